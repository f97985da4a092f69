"""Checks of a tokenizer."""

import json
from pathlib import Path

import numpy as np

from treadle.contracts.tokenizer import Codec
from treadle.store.folder import RunFolder
from treadle_tools.conformance.bench import Bench
from treadle_tools.conformance.checks import runs
from treadle_tools.conformance.report import Doubt, Fault, Skip
from treadle_tools.conformance.trial import sample_documents

_TEXTS = (
    *sample_documents(3),
    "",
    "Mixed CASE, 1234.5 and punctuation!?",
    "  two spaces,\ta tab\r\n\n\nand a trailing one ",
    "naïve e\u0301 ﬁ Ελληνικά 日本語 🙂👍🏽",
    "a\x00b\x7f\u00a0\u200b",
)


def round_trips(bench: Bench) -> None:
    codec = _built(bench)
    if not codec.lossless:
        raise Skip("its codec says that it isn't lossless.")
    for text in _TEXTS:
        if (back := codec.decode(codec.encode(text))) != text:
            raise Fault(
                f"{text!r:.60} came back as {back!r:.60}. If that is meant, set `lossless = False`."
            )


def ids_are_in_range(bench: Bench) -> None:
    codec = _built(bench)
    ids = [*_roles(codec), *codec.special.all, *(i for row in _encoded(codec) for i in row)]
    if wrong := [i for i in ids if not 0 <= i < codec.size]:
        raise Fault(f"it gives the id {wrong[0]}, but its size is {codec.size}.")


def special_tokens_stay_text(bench: Bench) -> None:
    codec = _built(bench)
    if not (roles := _roles(codec)):
        raise Skip("it has none.")
    spellings, ids = codec.vocabulary(), codec.encode("ba da")
    usual = ["<|endoftext|>", "<s>", "</s>", "<eos>", "<pad>", "[SEP]", "[MASK]"]
    for text in [*usual, *(spellings[i] for i in roles if spellings)]:
        if found := roles & {*codec.encode(f"ba {text} da"), *codec.encode(text)}:
            raise Fault(f"the text {text!r} in a document became the special id {min(found)}.")
    if codec.decode([*ids, *roles]) != codec.decode(ids):
        raise Fault("`decode` must leave special tokens out.")


def batches_match_single_texts(bench: Bench) -> None:
    codec = _built(bench)
    flat, counts = codec.encode_batch(_TEXTS)
    rows = np.split(flat, np.cumsum(counts)[:-1])
    for text, row, single in zip(_TEXTS, rows, _encoded(codec), strict=True):
        if row.tolist() != single:
            raise Fault(f"`encode_batch` and `encode` give different ids for {text!r:.60}.")


def counts_bytes(bench: Bench) -> None:
    codec = _built(bench)
    if not codec.lossless:
        raise Skip("its codec says that it isn't lossless.")
    text = " ".join(_TEXTS)
    counted, size = int(codec.token_bytes()[codec.encode(text)].sum()), len(text.encode())
    if abs(counted - size) > 2:
        raise Doubt(f"`token_bytes` counts {counted} of {size} bytes, so bits per byte are off.")


def survives_saving(bench: Bench) -> None:
    codec, folder = _built(bench), bench.folder / "saved"
    folder.mkdir()
    codec.save(folder)
    loaded = bench.fresh().load(folder.rename(bench.folder / "moved"))
    for name, value in _description(codec).items():
        if _description(loaded)[name] != value:
            raise Fault(f"its {name} changed with `save` and `load`.")


def fingerprint_follows_the_ids(bench: Bench) -> None:
    tokenizer = bench.fresh()
    if not tokenizer.fits:
        raise Skip("it fits nothing.")
    one, other = _built(bench), tokenizer.build(text[::-1] for text in sample_documents())
    if _encoded(one) != _encoded(other) and one.fingerprint() == other.fingerprint():
        raise Fault("two fits give different ids but one fingerprint, so stale tokens get used.")


def is_the_same_in_another_process(bench: Bench) -> None:
    there = json.loads(runs.in_another_process(bench, _describe, "building"))
    for name, value in _description(_built(bench)).items():
        if there[name] != value:
            raise Fault(
                f"its {name} is not stable between processes. Look for `hash()`, `id()`, the order "
                "of a set, or a global generator."
            )


def _built(bench: Bench) -> Codec:
    tokenizer = bench.fresh()
    return tokenizer.build(sample_documents() if tokenizer.fits else ())  # type: ignore[no-any-return]


def _describe(run: Path, file: Path) -> None:
    tokenizer = RunFolder(run).config().build("tokenizer")
    codec = tokenizer.build(sample_documents() if tokenizer.fits else ())
    file.write_text(json.dumps(_description(codec)), encoding="utf-8")


def _description(codec: Codec) -> dict[str, object]:
    special = vars(codec.special) | {"all": sorted(codec.special.all)}
    special["stops"] = list(codec.special.stops)
    return {
        "size": codec.size,
        "set of special ids": special,
        "encoding": _encoded(codec),
        "fingerprint": codec.fingerprint(),
    }


def _encoded(codec: Codec) -> list[list[int]]:
    return [[int(token) for token in codec.encode(text)] for text in _TEXTS]


def _roles(codec: Codec) -> set[int]:
    single = [i for name, i in vars(codec.special).items() if name not in ("all", "stops")]
    return {i for i in single if i is not None} | set(codec.special.stops)


CHECKS = (
    runs.passes_preflight,
    round_trips,
    ids_are_in_range,
    special_tokens_stay_text,
    batches_match_single_texts,
    counts_bytes,
    survives_saving,
    fingerprint_follows_the_ids,
    runs.trains,
    is_the_same_in_another_process,
)
