"""A run's training samples by index, with each source going on across phases and from a parent."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.contracts.dataset import Sample, Samples
from treadle.errors import Refused
from treadle.store.skips import Skip, next_kept
from treadle_tools.phases.cutting import Cut, piece_of, stride
from treadle_tools.phases.sources import FlatDealer, Place, Source, dealt_out, key_of, matched
from treadle_tools.phases.timeline import Stretch, has_phases

if TYPE_CHECKING:
    from treadle.plan.plan import Plan


@dataclass(frozen=True)
class _Leg:
    """How one stretch reads."""

    stretch: Stretch
    indices: range
    """Skipped ones too."""
    dealer: FlatDealer
    dealt_before: Mapping[str, int]
    cuts: Mapping[str, Cut]
    blocks_before: Mapping[str, int]
    """Where each source stands as it begins."""

    def blocks_at(self, index: int) -> dict[str, int]:
        """Where each source stands once the samples before `index` are taken."""
        return dict(self.blocks_before) | {
            name: self.cuts[name].next_block(count - self.dealt_before[name])
            for name, count in self.dealer.counts(index).items()
        }


class Reading:
    """Sample `i` is a pure function of the prepared plan and the skips."""

    def __init__(self, plan: Plan, skips: Sequence[Skip] = ()) -> None:
        assert plan.prepared is not None, "the data isn't prepared yet"
        self._plan, self._skips = plan, tuple(skips)
        is_plain = not has_phases(plan) and not plan.start.step
        self._plain = plan.samples("train") if is_plain else None
        self._opened: dict[tuple[str, int], Samples] = {}
        self._dealers = {s.data_phase: FlatDealer(plan.data, s.data_phase) for s in plan.stretches}

        sources = list(Source("", plan.data, plan.prepared, plan.run.seed).leaves())
        self._sources = {source.name: source for source in sources}
        places = dealt_out(plan.start.places, plan.data, plan.prepared)
        self.inherited, self._unused = matched(sources, places)
        """By source, where the parent stood in it."""
        if plan.start.seed == plan.run.seed:
            for name, place in self.inherited.items():
                self._sources[name] = replace(self._sources[name], seed=place.seed)
        self.places = {name: self._first_place(name) for name in self._sources}
        """By source, where this run starts in it."""
        self._legs = self._lay_out()

    def __getitem__(self, index: int) -> Sample:
        if self._plain is not None:
            return self._plain[index]
        leg = self._leg_at(index)
        name, dealt = leg.dealer.locate(index)
        block, piece = leg.cuts[name].locate(dealt - leg.dealt_before[name])
        sample = self._blocks(name)[block]
        if leg.stretch.seq_len != self.places[name].seq_len:
            window = self._plan.objective.window(leg.stretch.seq_len)
            sample = piece_of(sample, piece, window, self._token_bytes)
        return replace(sample, source=name) if name else sample

    def indices(self, step: int) -> range:
        """Those of the samples of a step, counted from 1."""
        if self._plan.start.began_earlier:
            raise Refused(
                "run.parent: an older Treadle began this branch, and kept no record of where in "
                "the data it started."
            )
        for leg in self._legs:
            if leg.stretch.first_step <= step <= leg.stretch.last_step:
                batch, steps = leg.stretch.global_batch, step - leg.stretch.first_step + 1
                stop = _index_after(leg.indices.start, steps, batch, self._skips)
                return range(stop - batch, stop)
        first, last = self._legs[0].stretch.first_step, self._legs[-1].stretch.last_step
        raise Refused(f"The run has no step {step:,}: it takes steps {first:,} to {last:,}.")

    def epochs(self) -> dict[str, float]:
        """How often each source that the run trains on has been gone through by its end."""
        blocks = self._legs[-1].blocks_at(self._legs[-1].indices.stop)
        drawn = {name for leg in self._legs for name in leg.cuts}
        return {name or "data": blocks[name] / len(self._blocks(name)) for name in sorted(drawn)}

    def facts(self, index: int) -> dict[str, Any]:
        """What a checkpoint records for resumes and children, if `index` is the next sample."""
        blocks = self._leg_at(index).blocks_at(index)
        places = [replace(place, position=blocks[name]) for name, place in self.places.items()]
        return {
            "start": asdict(self._plan.start),
            "places": [asdict(place) for place in (*places, *self._unused)],
        }

    def _first_place(self, name: str) -> Place:
        source, theirs = self._sources[name], self.inherited.get(name)
        lengths = self.lengths.get(name) or {theirs.seq_len if theirs else 0}
        seq_len, position = max(lengths), 0
        if len(lengths) > 1 and not self._can_be_cut(name, seq_len):
            raise Refused(
                f"train.phases: {f'the source {name!r}' if name else 'the data'} is packed with "
                f"whole chats, so it can't go on from sequences of {min(lengths):,} tokens to ones "
                f"of {seq_len:,}, or back. Train on it at one seq_len: in a blend, give it a "
                "weight of 0 at the others."
            )
        if theirs is not None and theirs.position:
            is_multiple = theirs.seq_len > seq_len and theirs.seq_len % seq_len == 0
            if is_multiple and self._can_be_cut(name, seq_len):
                seq_len = theirs.seq_len
            position = theirs.position * theirs.seq_len // seq_len
        return Place(name, source.prepared.fingerprint, source.seed, seq_len, position)

    @cached_property
    def lengths(self) -> dict[str, set[int]]:
        """By source, the sequence lengths at which it is trained on."""
        found: dict[str, set[int]] = {}
        for stretch in self._plan.stretches:
            for name in self._dealers[stretch.data_phase].counts(0):
                found.setdefault(name, set()).add(stretch.seq_len)
        return found

    def _can_be_cut(self, name: str, seq_len: int) -> bool:
        return "mask" not in self._open(name, seq_len)[0].extras

    def _lay_out(self) -> list[_Leg]:
        legs, first = [], self._plan.start.samples
        blocks = {name: place.position for name, place in self.places.items()}
        for stretch in self._plan.stretches:
            dealer = self._dealers[stretch.data_phase]
            before = dealer.counts(first)
            after = dealer.counts(first + stretch.steps * stretch.global_batch)
            cuts = {
                name: self._cut(name, stretch, blocks[name], after[name] - before[name])
                for name in before
            }
            stop = _index_after(first, stretch.steps, stretch.global_batch, self._skips)
            legs.append(_Leg(stretch, range(first, stop), dealer, before, cuts, blocks))
            first, blocks = stop, legs[-1].blocks_at(stop)
        return legs

    def _cut(self, name: str, stretch: Stretch, first: int, samples: int) -> Cut:
        if self._plain is not None:  # It has whole blocks, and needs to open no source twice.
            return Cut(first=first, pieces=1, planned=samples, epoch=1)
        window = self._plan.objective.window
        pieces = stride(window(self.places[name].seq_len)) // stride(window(stretch.seq_len))
        epoch = len(self._blocks(name))
        return Cut(first=first, pieces=pieces, planned=samples // pieces, epoch=epoch)

    def _leg_at(self, index: int) -> _Leg:
        later = bisect_right(self._legs, index, key=lambda leg: leg.indices.start)
        if not later:
            raise IndexError(f"sample {index} is from before the run's start")
        return self._legs[later - 1]

    def _blocks(self, name: str) -> Samples:
        return self._open(name, self.places[name].seq_len)

    def _open(self, name: str, seq_len: int) -> Samples:
        if (name, seq_len) not in self._opened:
            source, codec = self._sources[name], self._plan.codec
            assert codec is not None
            window = self._plan.objective.window(seq_len)
            samples = source.dataset.open(source.prepared, codec, "train", window, source.seed)
            if not len(samples):
                raise Refused(f"{key_of(name)}: it has nothing to train on.")
            self._opened[name, seq_len] = samples
        return self._opened[name, seq_len]

    @cached_property
    def _token_bytes(self) -> NDArray[np.int64]:
        assert self._plan.codec is not None
        return self._plan.codec.token_bytes()


def _index_after(index: int, steps: int, batch: int, skips: Sequence[Skip]) -> int:
    """Where `steps` steps end. One that would begin on a skipped sample begins after the skip."""
    while steps:
        index = next_kept(index, skips)
        until_skips = [-((index - skip.start) // batch) for skip in skips if skip.start > index]
        taken = min([steps, *until_skips])
        index, steps = index + taken * batch, steps - taken
    return index
