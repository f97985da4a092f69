"""Checks of a dataset."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from treadle.contracts.dataset import Prepared, Samples, Split, Window, Workspace
from treadle.contracts.phases import Mixture
from treadle.data import SPLITS
from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Doubt, Fault, Skip
from treadle_tools.phases.sources import FlatDealer, Source

_WINDOW = Window(33, overlap=1)
_STRETCH = 96
"""Tokens in a row that two splits don't share by chance."""


def prepares_alike_each_time(bench: Bench) -> None:
    for seed in (1, 2):
        with runs.global_seed(seed):
            again = _prepare(bench, f"cache-{seed}")
        if again.fingerprint != _prepared(bench).fingerprint:
            raise Fault(
                "preparing it again in another cache gave another fingerprint: its documents come "
                "from a global generator, or the fingerprint holds a path or a time."
            )
        if _read(_open(bench, prepared=again), range(32)) != _read(_open(bench), range(32)):
            raise Fault("preparing it again gave other samples under the same fingerprint.")
    try:
        json.dumps(dataclasses.asdict(again))
    except TypeError as error:
        raise Fault(f"`Prepared.details` must be JSON values: {error}") from None


def prepares_in_shards(bench: Bench) -> None:
    for shard in ((1, 2), (0, 2)):
        _prepare(bench, "cache-shards", shard)
    joined = _prepare(bench, "cache-shards")
    if joined.fingerprint != _prepared(bench).fingerprint:
        raise Fault("prepared in two shares, as on a cluster, it has another fingerprint.")
    if _read(_open(bench, prepared=joined), range(32)) != _read(_open(bench), range(32)):
        raise Fault("prepared in two shares, as on a cluster, it has other samples.")


def samples_are_deterministic(bench: Bench) -> None:
    readings = []
    for seed in (1, 2):
        with runs.global_seed(seed):
            readings.append(_read(_open(bench), range(32)))
    if readings[0] != readings[1]:
        raise Fault(
            "the same seed and index gave different samples: it uses a global random generator, or "
            "one that isn't seeded. Derive randomness from `seed` and the index."
        )


def samples_are_independent_of_layout(bench: Bench) -> None:
    with runs.global_seed(0):
        whole = _read(_open(bench), range(32))
    for rank in range(3):
        with runs.global_seed(0):
            share = _read(_open(bench), range(32)[rank::3][::-1])
        if wrong := [index for index in share if share[index] != whole[index]]:
            raise Fault(
                f"sample {wrong[0]} depends on which samples were read before it, so it would "
                "change with the number of ranks and at a resume."
            )


def samples_fit_the_window_and_vocabulary(bench: Bench) -> None:
    for split in SPLITS:
        samples = _open(bench, split)
        for index in range(0, len(samples), max(1, len(samples) // 1000)):
            sample, name = samples[index], f"{split} sample {index}"
            tokens, starts = sample.tokens, sample.starts
            if tokens.dtype.kind not in "iu" or not 0 < len(tokens) <= _WINDOW.length:
                raise Fault(f"{name} is {len(tokens)} {tokens.dtype} in a window of 33 ids.")
            if len(wrong := tokens[(tokens < 0) | (tokens >= bench.plan.vocab_size)]):
                size = bench.plan.vocab_size
                raise Fault(f"{name} has the id {wrong[0]}, outside the vocabulary of {size}.")
            if (np.diff([-1, *starts, len(tokens)]) <= 0).any():
                raise Fault(f"{name} has `starts` that don't ascend within it: {starts}.")


def continues_past_an_epoch(bench: Bench) -> None:
    samples = _open(bench)
    try:
        _read(samples, (len(samples), 3 * len(samples) + 1))
    except IndexError:
        raise Fault("indices past the end must continue in new epochs.") from None


def order_follows_the_seed(bench: Bench) -> None:
    if _read(_open(bench, seed=0), range(32)) == _read(_open(bench, seed=1), range(32)):
        raise Doubt("run.seed doesn't change the order of the training samples.")


def deals_as_it_opens(bench: Bench) -> None:
    mixture, codec = bench.fresh(), bench.plan.codec
    if not isinstance(mixture, Mixture):
        raise Skip("it is no mixture.")
    assert codec is not None
    sources = {
        source.name: source.dataset.open(source.prepared, codec, "train", _WINDOW, source.seed)
        for source in Source("", mixture, _prepared(bench), seed=0).leaves()
    }
    for phase in (None, *mixture.phases):
        dealer, dealt = FlatDealer(mixture, phase), Counter[str]()
        for index in range(100):
            name, position = dealer.locate(index)
            if position != dealt[name] or Counter(dealer.counts(index)) != dealt:
                raise Fault(f"its dealer's `locate` and `counts` disagree at index {index}.")
            dealt[name] += 1
    dealer, samples = FlatDealer(mixture), _open(bench)
    for index in range(32):
        name, position = dealer.locate(index)
        if not np.array_equal(samples[index].tokens, sources[name][position].tokens):
            raise Fault(
                f"sample {index} from `open` isn't the one that `dealer(None)` and `part` lead to, "
                "so a branch would repeat samples."
            )


def splits_are_disjoint(bench: Bench) -> None:
    # With this overlap every stretch lies whole in some sample, wherever windows begin.
    wide = Window(4 * _STRETCH, overlap=_STRETCH)
    opened = {split: _open(bench, split, window=wide) for split in SPLITS}
    if not (held := [split for split in SPLITS[1:] if len(opened[split])]):
        raise Skip("it holds out nothing.")
    doubts = []
    for split in held:
        stretches = []
        for index in range(min(len(opened[split]), 100)):
            sample = opened[split][index]
            for start, end in pairwise([0, *sample.starts, len(sample.tokens)]):
                if end - start >= _STRETCH // 2:
                    stretches.append(_spelled(sample.tokens[start:end][:_STRETCH]))
        for other in SPLITS[: SPLITS.index(split)]:
            indices = range(min(len(opened[other]), 2000))
            text = b"".join(_spelled(opened[other][index].tokens) for index in indices)
            shared = [stretch for stretch in stretches if stretch in text]
            if len(shared) > len(stretches) / 10:
                assert bench.plan.codec is not None
                example = bench.plan.codec.decode(np.frombuffer(shared[0], np.uint32).tolist())
                message = (
                    f"{len(shared)} of {len(stretches)} passages of the {split} split are in the "
                    f"{other} split too, such as {example!r:.80}."
                )
                if len(shared) > len(stretches) / 2:
                    raise Fault(message)
                doubts.append(f"{message} That may be text which different documents share.")
    if doubts:
        raise Doubt(doubts[0])


def is_the_same_in_another_process(bench: Bench) -> None:
    if runs.in_another_process(bench, _prepare_anew, "preparing") != _prepared(bench).fingerprint:
        raise Fault(
            "its fingerprint is not stable between processes, so a run can't be resumed. Look for "
            "the order of a set, `hash()` or `id()`."
        )


def _prepare_anew(run: Path, file: Path) -> None:
    folder, workspace = RunFolder(run), Workspace(cache=file.with_suffix(""))
    workspace.cache.mkdir()
    codec = folder.config().build("tokenizer").load(folder.tokenizer)
    prepared = folder.config().build("data").prepare(codec, workspace)
    file.write_text(prepared.fingerprint, encoding="utf-8")


def matches_one_process_on_two(bench: Bench) -> None:
    cause = "Its samples depend on the rank or on the number of ranks."
    runs.require_layout(bench, "ddp", ("strategy=ddp", "launcher.devices=2"), cause)


def _prepared(bench: Bench) -> Prepared:
    assert bench.plan.prepared is not None
    return bench.plan.prepared


def _prepare(bench: Bench, cache: str, shard: tuple[int, int] | None = None) -> Prepared:
    workspace = Workspace(cache=bench.folder / cache, shard=shard)
    workspace.cache.mkdir(exist_ok=True)
    return bench.fresh().prepare(bench.plan.codec, workspace)  # type: ignore[no-any-return]


def _open(
    bench: Bench,
    split: Split = "train",
    seed: int = 0,
    window: Window = _WINDOW,
    prepared: Prepared | None = None,
) -> Samples:
    return bench.fresh().open(prepared or _prepared(bench), bench.plan.codec, split, window, seed)  # type: ignore[no-any-return]


def _read(samples: Samples, indices: Iterable[int]) -> dict[int, Any]:
    read = {index: samples[index] for index in indices}
    return {i: (list(s.tokens), list(s.starts), s.source, s.bytes) for i, s in read.items()}


def _spelled(tokens: Any) -> bytes:
    return np.asarray(tokens, dtype=np.uint32).tobytes()


CHECKS = (
    runs.passes_preflight,
    prepares_alike_each_time,
    prepares_in_shards,
    samples_are_deterministic,
    samples_are_independent_of_layout,
    samples_fit_the_window_and_vocabulary,
    continues_past_an_epoch,
    order_follows_the_seed,
    deals_as_it_opens,
    splits_are_disjoint,
    runs.trains,
    is_the_same_in_another_process,
    matches_one_process_on_two,
)
