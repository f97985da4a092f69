"""What was written comes back whole, and a cut or damaged file loses nothing in silence."""

import bz2
import gzip
import lzma
import random

import pytest

from data_files import FORMS, jsonl, read, thirds, zstd
from treadle import Refused

LETTERS = "ab ,;|\"'\\\n\r\t]}NA0é😀\u2028"
CHECKED = [
    "a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "padded.jsonl.xz", "a.parquet.gz", "a.zip", "a.tgz",
    "a.tar.bz2", "a.tar.xz", "nested.zip",
]  # fmt: skip
"""The forms in which a checksum covers everything."""
PLACES = 60


def documents(seed):
    chance = random.Random(seed)
    drawn = ("".join(chance.choices(LETTERS, k=chance.randint(1, 40))) for _ in range(15))
    return [f"{number}{text}" for number, text in enumerate(drawn)]


def outcome(folder, name, content):
    """The documents and the number of skips, or None for a refusal that names the file."""
    try:
        found, skipped = read(folder, {name: content}, skip_bad=True)
    except Refused as error:
        assert name in str(error)
        return None
    return found, skipped.total()


def places(content, seed):
    used = len(content.rstrip(b"\0"))  # A tar ends in kilobytes of zeros.
    return sorted({1, 2, used - 1, *random.Random(seed).sample(range(1, used), PLACES)})


@pytest.mark.parametrize("name", FORMS)
def test_documents_come_back_whole(tmp_path, name):
    for seed in range(10):
        texts = documents(seed)
        assert read(tmp_path, {name: FORMS[name](texts)}) == (texts, {})


@pytest.mark.parametrize("name", FORMS)
def test_a_cut_gives_a_refusal_or_whole_documents_and_a_count(tmp_path, name):
    texts = documents(0)
    content = FORMS[name](texts)
    for place in places(content, name):
        if (result := outcome(tmp_path, name, content[:place])) is None:
            continue
        found, skipped = result
        assert found == texts[: len(found)], place
        if name in ("a.jsonl", "a.csv", "a.tsv"):  # They have no mark at the end.
            before, after = content[:place], content[place:]
            between_rows = before.endswith((b"\r", b"\n")) or after.startswith((b"\r", b"\n"))
            in_the_id = name != "a.jsonl" and before.rstrip(b"0123456789").endswith((b",", b"\t"))
            assert skipped == 1 or between_rows or in_the_id, place
        elif ".jsonl." in name:  # Nor can a cut between two streams be seen.
            assert len(found) % len(thirds(texts)[0]) == 0, place
        else:
            assert found == texts, place


@pytest.mark.parametrize("name", FORMS)
def test_damage_gives_a_refusal_or_a_count_as_far_as_the_format_can_tell(tmp_path, name):
    texts = documents(1)
    content = FORMS[name](texts)
    chance = random.Random(name)
    for place in places(content, name):
        damaged = bytearray(content)
        damaged[place] ^= 1 << chance.randrange(8)
        if (result := outcome(tmp_path, name, bytes(damaged))) is None:
            continue
        found, skipped = result
        if name in CHECKED:
            assert found == texts, place
        elif not name.endswith(".zst"):  # Without a checksum, one bit of zstd can alter any row.
            lost = [text for text in texts if text not in found]
            assert len(lost) <= 2 or name in ("a.parquet", "a.arrow", "a.feather"), place
            assert len(found) + skipped >= len(texts) - 1, place  # Two lines may have become one.


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.bz2", bz2.compress), ("a.xz", lzma.compress), ("a.gz", gzip.compress), ("a.zst", zstd)],
)
@pytest.mark.parametrize("stream", range(3))
def test_damage_at_the_start_of_a_stream_is_not_the_end(tmp_path, name, compress, stream):
    parts = [compress(jsonl(each)) for each in thirds(documents(2))]
    parts[stream] = b"?" + parts[stream][1:]
    with pytest.raises(Refused, match="damaged or cut short"):
        read(tmp_path, {name: b"".join(parts)}, "", skip_bad=True)
