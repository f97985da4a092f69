import pytest

from corpora import prepare, sentences, stored_texts, write_jsonl
from treadle import Refused
from treadle_plugins.datasets import Hub

datasets = pytest.importorskip("datasets")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for seed, name in enumerate(("train-0", "train-1", "validation")):
        write_jsonl(tmp_path / "repository" / f"{name}.jsonl", sentences(20, seed))
    return tmp_path / "repository"


def test_a_repository_streams_in_order_and_edits_are_seen(repository, tmp_path):
    dataset = Hub(path=str(repository), validation_split="validation")
    _, prepared = prepare(dataset, tmp_path / "cache", workers=2)
    assert stored_texts(prepared) == sentences(20, 0) + sentences(20, 1)
    assert stored_texts(prepared, "validation") == sentences(20, 2)
    write_jsonl(repository / "validation.jsonl", ["new"])
    assert stored_texts(prepare(dataset, tmp_path / "cache")[1], "validation") == ["new"]


def test_a_limit_and_a_choice_of_files(repository, tmp_path):
    dataset = Hub(path=str(repository), files=("train-1*",), limit=3, split=(1, 0))
    assert stored_texts(prepare(dataset, tmp_path / "cache")[1]) == sentences(20, 1)[:3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"field": "body"}, "fields found are 'text'"), ({"train_split": "dev"}, "validation")],
)
def test_a_wrong_name_lists_the_right_ones(repository, tmp_path, settings, message):
    with pytest.raises(Refused, match=message):
        prepare(Hub(path=str(repository), **settings), tmp_path / "cache")
