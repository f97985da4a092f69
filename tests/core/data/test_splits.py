import pytest
from pydantic import TypeAdapter, ValidationError

from corpora import Listed, prepare, sentences, stored_texts
from treadle import Refused
from treadle.data import SPLITS, Ratios


def divided(cache, texts, split=None):
    _, prepared = prepare(Listed(texts=texts, split=split), cache)
    return [stored_texts(prepared, name) for name in SPLITS]


def test_a_sorted_corpus_splits_evenly_and_duplicates_stay_together(tmp_path):
    texts = sentences(2000, seed=1) * 2 + sentences(4000, seed=2)
    parts = divided(tmp_path, texts, (60, 20, 20))
    assert sorted(text for part in parts for text in part) == sorted(texts)
    assert sum(len(set(part)) for part in parts) == len(set(texts))
    for part, share in zip(parts, (0.6, 0.2, 0.2), strict=True):
        for source in "12":
            count = sum(text.startswith(source) for text in part)
            assert count / 4000 == pytest.approx(share, abs=0.03)
    assert divided(tmp_path, texts, (0.6, 0.2, 0.2)) == parts
    assert divided(tmp_path, texts, (70, 10, 20))[2] == parts[2]


@pytest.mark.parametrize(("count", "held"), [(2, 1), (5, 1), (100, 10), (1500, 20)])
def test_by_default_a_small_corpus_has_a_validation_split(tmp_path, count, held):
    train, validation, test = divided(tmp_path, sentences(count))
    assert (len(train), len(validation), len(test)) == (count - held, held, 0)


def test_by_default_a_large_corpus_holds_out_a_hundredth(tmp_path):
    assert 70 < len(divided(tmp_path, sentences(10_000))[1]) < 130


def test_by_default_the_end_of_a_single_document_is_held_out(tmp_path):
    book = "\n".join(sentences(200))
    (train,), (validation,), _ = divided(tmp_path, [book])
    assert train + validation == book
    assert 0.05 <= len(validation) / len(book) <= 0.1


def test_the_bulk_of_a_tiny_corpus_is_never_held_out(tmp_path):
    for letter in "abcdef":
        assert divided(tmp_path, [letter * 5000, "note"])[1] == ["note"]


def test_a_split_that_leaves_nothing_to_train_on_is_refused_unless_meant(tmp_path):
    with pytest.raises(Refused, match=r"data\.split"):
        divided(tmp_path, ["only"], (1, 10**9))
    assert divided(tmp_path, ["only"], (0, 1)) == [[], ["only"], []]


@pytest.mark.parametrize("ratios", [(1,), (1, 1, 1, 1), (0, 0), (2, -1), (float("nan"), 1)])
def test_bad_ratios_are_invalid(ratios):
    with pytest.raises(ValidationError, match="90,5,5"):
        TypeAdapter(Ratios).validate_python(ratios)
