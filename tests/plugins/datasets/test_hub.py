import json
import os
import subprocess
import sys

import pytest

from corpora import prepare, sentences, stored_texts, write_jsonl
from data_files import delimited, jsonl, parquet
from hub_server import serving
from treadle import Refused
from treadle_plugins.datasets import Hub, Text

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


CELLS = ["NA", "007", "null", "1.50", "True", "2024-01-02"]
CARD = "---\nconfigs:\n- config_name: default\n  data_files: train.csv\n  sep: '#'\n---\n"


@pytest.mark.parametrize(
    ("files", "texts"),
    [
        ({"train.csv": delimited(CELLS)}, CELLS),
        ({"train.tsv": delimited(CELLS, "\t")}, CELLS),
        ({"train.csv": delimited(CELLS, "#"), "README.md": CARD.encode()}, CELLS),
        ({"train.jsonl": jsonl(CELLS[-1:])}, CELLS[-1:]),
        ({"train.txt": "\n".join(CELLS).encode()}, CELLS),
    ],
)
def test_a_cell_keeps_its_text(repository, tmp_path, files, texts):
    (folder := tmp_path / "cells").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert stored_texts(prepare(Hub(path=str(folder), split=(1, 0)), tmp_path / "c")[1]) == texts


def test_a_saved_dataset_gives_its_rows_and_keeps_its_splits(tmp_path):
    texts = {"train": sentences(9), "validation": sentences(3, 1), "test": sentences(3, 2)}
    splits = {name: datasets.Dataset.from_dict({"text": own}) for name, own in texts.items()}
    saved = tmp_path / "saved"
    datasets.DatasetDict(splits).save_to_disk(saved, num_shards=dict.fromkeys(texts, 2))
    first = next((saved / "train").glob("*.arrow"))
    (saved / "train" / "cache-1.arrow").write_bytes(first.read_bytes())  # As `map` leaves it.
    hub = Hub(path=str(saved), validation_split="validation", test_split="test")
    for dataset in (Text(paths=[str(saved)]), hub):
        prepared = prepare(dataset, tmp_path / "cache")[1]
        assert {name: stored_texts(prepared, name) for name in texts} == texts
    one = Hub(path=str(saved / "train"), split=(1, 0))
    assert stored_texts(prepare(one, tmp_path / "cache")[1]) == texts["train"]
    first.unlink()
    with pytest.raises(Refused, match=f"{first.name} is missing"):
        prepare(Text(paths=[str(saved)]), tmp_path / "cache")


CLIENT = """
import json, sys, treadle
from corpora import prepare, stored_texts
from treadle_plugins.datasets import Hub
for cache in sys.stdin:
    try:
        prepared = prepare(Hub(path="us/notes", split=(1, 0)), cache.strip())[1]
        print(json.dumps([stored_texts(prepared), [each.path for each in prepared.stores]]))
    except treadle.TreadleError as error:
        print(json.dumps(str(error)))
    sys.stdout.flush()
"""


def test_the_hub_is_asked_little_and_not_needed_once_the_data_is_prepared(tmp_path):
    files = {f"data/train-{n}.parquet": parquet(sentences(8, n)) for n in range(3)}
    with serving(files) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", CLIENT], env=os.environ | env, **pipes
        ) as client:

            def prepared(cache):
                print(tmp_path / cache, file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            first = prepared("cache")
            assert first[0] == [text for n in range(3) for text in sentences(8, n)]
            assert sum("README.md" in path for path in hub.asked) <= 2
            files["README.md"] = b"Only the card is new."
            hub.asked.clear()
            assert prepared("cache") == first
            assert not [path for path in hub.asked if "/resolve/" in path and "parquet" in path]
            hub.is_down = True
            assert prepared("cache") == first
            assert "can't be reached" in prepared("empty")


def test_files_and_splits_that_are_not_read_are_named(repository, tmp_path):
    (repository / "train-2.csv").write_bytes(delimited(CELLS))
    assert prepare(Hub(path=str(repository)), tmp_path / "cache")[1].notes == (
        "Left out the dataset's other splits: validation.",
        "Left out files in no split of this subset: 1 (such as train-2.csv).",
    )
