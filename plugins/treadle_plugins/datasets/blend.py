"""A weighted mixture of datasets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import Field

from treadle import (
    Codec,
    Dataset,
    Dealer,
    Filter,
    Finding,
    FitSample,
    Mixture,
    Phase,
    Prepared,
    Refused,
    Sample,
    Samples,
    Split,
    StoreInfo,
    TreadleError,
    Window,
    Workspace,
    did_you_mean,
)
from treadle.data import digest
from treadle_plugins.datasets.blend_filters import filter_notes, filtered_sources
from treadle_plugins.datasets.files import key_of, rekeyed

if TYPE_CHECKING:
    from treadle import Plan


Weights: TypeAlias = dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


@dataclass(frozen=True, kw_only=True)
class BlendPhase(Phase):
    """A part of a run with another mix."""

    weights: Weights = field(default_factory=dict)


@dataclass(kw_only=True)
class Blend(Mixture):
    """Mixes datasets in shares that hold in every stretch of the run, and validates on each."""

    sources: dict[str, Dataset] = field(default_factory=dict)
    """The datasets, by the names that overrides and metrics use."""
    weights: Weights = field(default_factory=dict)
    """Each source's share of the samples, on any scale. By default they are equal. A source of
    weight 0 is only validated on."""
    fit_on: Sequence[str] = ()
    """The sources that a tokenizer learns from. By default all of them, by weight."""
    filters: dict[str, Filter] = field(default_factory=dict)
    """What cleans all the sources, after their own filters. Duplicates are found across them."""
    phases: dict[str, BlendPhase] = field(default_factory=dict)
    """By name, parts of the run with a `start`, maybe an `end`, and `weights` of their own."""

    def check(self, plan: Plan) -> Iterable[Finding]:
        return self._mistakes(key_of(self, plan)) if plan.prepared is None else ()

    def estimate(self, bytes_per_token: float) -> Mapping[str, tuple[float, float, float]]:
        shares, found = self._shares(), {}
        for name, weight in shares.items():
            if not (inner := self.sources[name].estimate(bytes_per_token)):
                return {}
            for part, (share, train, validation) in inner.items():
                key = name if list(inner) == ["data"] else f"{name}/{part}"
                found[key] = (share * weight / sum(shares.values()), train, validation)
        return found

    def _mistakes(self, key: str) -> Iterator[Finding]:
        if not self.sources:
            message = "name the datasets to mix, as in sources={'web': conf(Text)(paths=[...])}."
            yield Finding("error", f"{key}.sources", message)
        mixes = {"weights": self.weights}
        for name, phase in self.phases.items():
            mixes[f"phases.{name}.weights"] = phase.weights
            if not phase.weights:
                yield Finding("error", f"{key}.phases.{name}.weights", "give each source's weight.")
        for setting, names in (*mixes.items(), ("fit_on", self.fit_on)):
            for name in names:
                if name not in self.sources:
                    message = f"there is no source '{name}'. {did_you_mean(name, self.sources)}"
                    yield Finding("error", f"{key}.{setting}", message)
        for setting, weights in mixes.items():
            for name in self.sources:
                if weights and name not in weights:
                    message = f"the source '{name}' has no weight."
                    yield Finding(
                        "error", f"{key}.{setting}", message, f"+{key}.{setting}.{name}=1"
                    )
            if weights and not any(weights.values()):
                yield Finding("error", f"{key}.{setting}", "at least one weight must be above 0.")
        if self.phases and key != "data":
            yield Finding("error", f"{key}.phases", "only the outermost blend can have phases.")

    def dealer(self, phase: str | None) -> Dealer:
        return _Choice({name: share for name, share in self._shares(phase).items() if share})

    def part(self, name: str, prepared: Prepared, seed: int) -> tuple[Prepared, int]:
        return _restored(prepared.details["sources"][name]), int(digest(seed, name)[:8], 16)

    def _shares(self, phase: str | None = None) -> dict[str, int]:
        """The weights as the smallest whole numbers, by name so that their order doesn't matter."""
        if finding := next(self._mistakes("data"), None):
            raise Refused(str(finding))
        weights = self.weights if phase is None else self.phases[phase].weights
        exact = {name: Fraction(str(weights.get(name, 1))) for name in sorted(self.sources)}
        total = sum(exact.values())
        scale = math.lcm(*((weight / total).denominator for weight in exact.values()))
        return {name: int(weight / total * scale) for name, weight in exact.items()}

    def fit_sample(self, workspace: Workspace, max_bytes: int) -> FitSample | None:
        shares = {
            name: max(share, 1)
            for name, share in self._shares().items()
            if (name in self.fit_on if self.fit_on else share)
        }
        sources = filtered_sources(self, workspace)
        samples = []
        for name, share in shares.items():
            size = max(max_bytes * share // sum(shares.values()), 1)
            with _within(name):
                sample = sources[name].fit_sample(workspace, size)
            if sample is None:
                return None
            samples.append(sample)
        key = digest([sample.key for sample in samples])
        return FitSample(key, lambda: chain.from_iterable(each.documents() for each in samples))

    def adapt(self, codec: Codec) -> Codec:
        for name in sorted(self.sources):
            with _within(name):
                codec = self.sources[name].adapt(codec)
        return codec

    def prepare(self, codec: Codec, workspace: Workspace) -> Prepared:
        shares = self._shares()
        sources = filtered_sources(self, workspace)
        parts = {}
        for name in shares:
            with _within(name):
                parts[name] = sources[name].prepare(codec, workspace)
        details = {"sources": {name: asdict(part) for name, part in parts.items()}}
        notes = [f"{name}: {note}" for name, part in parts.items() for note in part.notes]
        return Prepared(
            fingerprint=digest(shares, [part.fingerprint for part in parts.values()]),
            stores=tuple(store for part in parts.values() for store in part.stores),
            details=details,
            notes=(*notes, *filter_notes(self, details)),
        )

    def open(
        self, prepared: Prepared, codec: Codec, split: Split, window: Window, seed: int
    ) -> Samples:
        shares = self._shares()
        opened = {}
        for name, share in shares.items():
            part, own_seed = self.part(name, prepared, seed)
            with _within(name):
                samples = self.sources[name].open(part, codec, split, window, own_seed)
            if len(samples):
                opened[name] = _Named(samples, name)
            elif split == "train" and share:
                raise Refused(f"data.sources.{name}: it has a weight, but nothing to train on.")
        return _Mixture(opened, {name: shares[name] for name in opened})


def _restored(plain: Mapping[str, Any]) -> Prepared:
    stores = tuple(StoreInfo(**store) for store in plain["stores"])
    return Prepared(**{**plain, "stores": stores, "notes": tuple(plain["notes"])})


@contextmanager
def _within(name: str) -> Iterator[None]:
    """Make the keys in a source's messages the ones that its overrides need."""
    try:
        yield
    except TreadleError as error:
        error.args = (rekeyed(str(error), f"data.sources.{name}"),)
        raise


class _Named(Samples):
    """A source's samples under its name, which a mixture within it extends: `web/news`."""

    def __init__(self, samples: Samples, name: str) -> None:
        self._samples = samples
        self._name = name
        self._is_mixture = bool(samples.sources())

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        sample = self._samples[index]
        name = f"{self._name}/{sample.source}" if self._is_mixture else self._name
        return replace(sample, source=name)

    def sources(self) -> Mapping[str, Samples]:
        inner = {f"{self._name}/{name}": part for name, part in self._samples.sources().items()}
        return {name: _Named(part, name) for name, part in inner.items()}

    def epochs(self, count: int) -> Mapping[str, float]:
        if not self._is_mixture:
            return {self._name: count / len(self)}
        return {f"{self._name}/{name}": n for name, n in self._samples.epochs(count).items()}


class _Choice:
    """Deals positions out to sources, as Bresenham's line deals them to two directions.

    Halving the sources until one is left keeps each within a sample or two of its share, at every
    position and without a table.
    """

    def __init__(self, shares: Mapping[str, int]) -> None:
        names = list(shares)
        self._name = names[0]
        self._total = sum(shares.values())
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
        self._halves = [_Choice({name: shares[name] for name in half}) for half in halves]

    def _to_first_half(self, count: int) -> int:
        return (2 * count * self._halves[0]._total + self._total) // (2 * self._total)

    def locate(self, index: int) -> tuple[str, int]:
        """The source of position `index`, and how many positions it had before."""
        if not self._halves:
            return self._name, index
        before = self._to_first_half(index)
        if self._to_first_half(index + 1) > before:
            return self._halves[0].locate(before)
        return self._halves[1].locate(index - before)

    def counts(self, count: int) -> dict[str, int]:
        """How many of the first `count` positions each source has."""
        if not self._halves:
            return {self._name: count}
        first = self._to_first_half(count)
        return self._halves[0].counts(first) | self._halves[1].counts(count - first)


class _Mixture(Samples):
    def __init__(self, parts: Mapping[str, _Named], shares: Mapping[str, int]) -> None:
        self._parts = parts
        drawn = {name: share for name, share in shares.items() if share} or dict.fromkeys(parts, 1)
        self._choice = _Choice(drawn) if drawn else None
        self._length = sum(len(parts[name]) for name in drawn)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if self._choice is None or index < 0:
            raise IndexError(f"there is no sample {index} in a split of {len(self)}")
        name, position = self._choice.locate(int(index))
        return self._parts[name][position]

    def sources(self) -> Mapping[str, Samples]:
        found: dict[str, Samples] = {}
        for name, part in self._parts.items():
            found |= part.sources() or {name: part}
        return found

    def epochs(self, count: int) -> Mapping[str, float]:
        found: dict[str, float] = {}
        counts = self._choice.counts(count) if self._choice else {}
        for name, taken in counts.items():
            found |= self._parts[name].epochs(taken)
        return found
