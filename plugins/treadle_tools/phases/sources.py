"""A dataset as a flat list of sources, however its mixtures are nested, and a run's place in each.

Sources are named as in metrics, such as `web/news`. A dataset that is no mixture has one, with the
empty name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from treadle.contracts.dataset import Dataset, Prepared
from treadle.contracts.phases import Mixture


@dataclass(frozen=True)
class Source:
    name: str
    dataset: Dataset
    prepared: Prepared
    seed: int

    def leaves(self) -> Iterator[Source]:
        """The sources within it that are no mixtures."""
        if not isinstance(self.dataset, Mixture):
            yield self
            return
        for name, dataset in self.dataset.sources.items():
            prepared, seed = self.dataset.part(name, self.prepared, self.seed)
            yield from Source(_joined(self.name, name), dataset, prepared, seed).leaves()


@dataclass(frozen=True)
class Place:
    """How far a run has read the source with this fingerprint, and in which order."""

    name: str
    fingerprint: str
    seed: int
    seq_len: int
    position: int
    """How many samples of `seq_len` it has had, over all epochs."""


class FlatDealer:
    """Deals indices out to a dataset's leaves."""

    def __init__(self, dataset: Dataset, phase: str | None = None) -> None:
        self._own, self._inner = None, {}
        if isinstance(dataset, Mixture):
            self._own = dataset.dealer(phase)
            self._inner = {name: FlatDealer(source) for name, source in dataset.sources.items()}

    def locate(self, index: int) -> tuple[str, int]:
        if self._own is None:
            return "", index
        name, position = self._own.locate(index)
        leaf, position = self._inner[name].locate(position)
        return _joined(name, leaf), position

    def counts(self, count: int) -> dict[str, int]:
        if self._own is None:
            return {"": count}
        return {
            _joined(name, leaf): taken
            for name, share in self._own.counts(count).items()
            for leaf, taken in self._inner[name].counts(share).items()
        }

    def shares(self) -> dict[str, float]:
        many = 10**12
        return {name: count / many for name, count in self.counts(many).items()}


def dealt_out(places: Sequence[Place], dataset: Dataset, prepared: Prepared) -> list[Place]:
    """`places`, with one in the whole of `dataset` replaced by those in its leaves."""
    found = []
    for place in places:
        if place.fingerprint != prepared.fingerprint or not isinstance(dataset, Mixture):
            found.append(place)
            continue
        counts = FlatDealer(dataset).counts(place.position)
        found += [
            replace(
                place,
                name=leaf.name,
                fingerprint=leaf.prepared.fingerprint,
                seed=leaf.seed,
                position=counts.get(leaf.name, 0),
            )
            for leaf in Source("", dataset, prepared, place.seed).leaves()
        ]
    return found


def matched(
    sources: Sequence[Source], places: Sequence[Place]
) -> tuple[dict[str, Place], list[Place]]:
    """By name, the place of each source whose content is unchanged; and the places left over.

    A source may have been renamed. The name decides only among those of equal content.
    """
    found: dict[str, Place] = {}
    left = list(places)
    for needs_name in (True, False):
        for source in sources:
            alike = (place for place in left if place.fingerprint == source.prepared.fingerprint)
            place = next((p for p in alike if p.name == source.name or not needs_name), None)
            if place is not None and source.name not in found:
                found[source.name] = place
                left.remove(place)
    return found, left


def key_of(name: str) -> str:
    """What overrides call a source."""
    return "data" + "".join(f".sources.{part}" for part in name.split("/") if part)


def _joined(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner
