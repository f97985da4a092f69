"""A pretrained model's files, in a folder or on the hub. Each is fetched only when needed."""

from __future__ import annotations

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

import treadle
from treadle import Codec, Refused
from treadle_plugins.huggingface_files import fetch_snapshot, is_local
from treadle_plugins.models.huggingface.read_ahead import read_ahead
from treadle_plugins.tokenizers.codec import JsonCodec
from treadle_plugins.tokenizers.pretrained import find_tokenizer, read_tokenizer

KEY = "model.pretrained"
RECORD = "treadle_model.json"
CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_FORMAT = 1
_ADAPTER = "adapter_config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise Refused(f"{KEY}: can't read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(
            f"{KEY}: {path} is not valid JSON ({error}). Correct it, or fetch it again."
        ) from None
    if not isinstance(value, dict):
        raise Refused(f"{KEY}: {path} should hold a JSON object.")
    return value


def write_json(path: Path, value: object) -> None:
    """Indented as transformers does it."""
    treadle.write_json(path, value, indent=2)


class Source:
    """With `saved`, a folder that `save` wrote, only weights and tokenizer need the original."""

    def __init__(self, name: str, revision: str | None, saved: Path | None = None) -> None:
        self.name, self.saved, self._revision = name, saved, revision
        self._record = read_json(saved / RECORD) if saved else {}
        self._warned: set[str] = set()
        if self._record.get("format", _FORMAT) > _FORMAT:
            raise Refused(f"{saved} was written by a newer Treadle. Upgrade to open it.")

    def refuse_new_run(self, message: str) -> None:
        """Refuse what older versions let pass. A run that one of them began is only warned."""
        if self.saved is None or self._record.get("strict"):
            raise Refused(f"{KEY}: {message}")
        if message not in self._warned:
            self._warned.add(message)
            logging.getLogger("treadle").warning(
                f"This run goes on as it began. A new run would be refused: {message}"
            )

    def _refuse_adapter(self, folder: Path) -> None:
        if (folder / _ADAPTER).is_file():
            self.refuse_new_run(
                f"{self.name} holds an adapter ({_ADAPTER}), which transformers would apply. Give "
                "a folder with the two merged, as by peft's merge_and_unload, or the base alone."
            )

    @cached_property
    def _described_in(self) -> Path:
        if Path(self.name).is_file():
            raise Refused(f"{KEY}: {self.name} is a file. Give the folder that holds it.")
        folder = self.saved or fetch_snapshot(
            self.name, [CONFIG, GENERATION, _ADAPTER], key=KEY, revision=self._revision
        )
        if (folder / "config.yaml").is_file() and (folder / "manifest.json").is_file():
            raise Refused(
                f"{KEY}: {self.name} is a run folder. Give the folder that `treadle export` "
                "writes from it, or go on from the run with run.parent."
            )
        self._refuse_adapter(folder)
        if not (folder / CONFIG).is_file():
            raise Refused(f"{KEY}: {self.name} has no {CONFIG}, so it is not a Hugging Face model.")
        return folder

    @cached_property
    def commit(self) -> str | None:
        if self.saved:
            return self._record["commit"]  # type: ignore[no-any-return]
        return None if is_local(self.name) else self._described_in.name

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self._described_in / CONFIG)

    @cached_property
    def generation(self) -> dict[str, Any]:
        file = self._described_in / GENERATION
        return read_json(file) if file.is_file() else {}

    @cached_property
    def named_tokens(self) -> dict[int, str]:
        """The tokens that the two configs give by id, which another vocabulary may renumber."""
        if self.saved:
            return {int(index): token for index, token in self._record["tokens"].items()}
        tokens = (self.codec.vocabulary() if self.codec else None) or ()
        settings = (*self.config.items(), *self.generation.items())
        values = [value for key, value in settings if key.endswith("_token_id")]
        ids = [i for value in values for i in (value if isinstance(value, list) else [value])]
        return {i: tokens[i] for i in ids if isinstance(i, int) and 0 <= i < len(tokens)}

    @cached_property
    def codec(self) -> Codec | None:
        """The tokenizer that the weights were trained with, if it lies beside them."""
        if (path := find_tokenizer(self.name, KEY, self.commit)) is None:
            return None
        try:
            return JsonCodec(read_tokenizer(path, KEY))
        except Refused as error:
            cause = str(error).removeprefix(f"{KEY}: ")
            if path.suffix in (".model", ".tiktoken"):  # The run may have a conversion of it.
                logging.getLogger("treadle").warning(f"{KEY}: rows are matched by id, as {cause}")
            else:
                self.refuse_new_run(cause)
            return None

    def lacks_weights(self) -> bool:
        """As far as can be told without downloading them."""
        files = (Path(self.name, name) for name in (WEIGHTS, INDEX))
        return is_local(self.name) and not any(file.is_file() for file in files)

    @cached_property
    def weight_files(self) -> list[Path]:
        folder = self._fetch((WEIGHTS, INDEX), any_will_do=True)
        if self.saved and not self._record.get("strict"):
            self._refuse_adapter(folder)
        if (folder / WEIGHTS).is_file():
            return [folder / WEIGHTS]
        if not (folder / INDEX).is_file():
            raise Refused(
                f"{KEY}: {self.name} has a {CONFIG} but no weights ({WEIGHTS} or {INDEX}). To "
                "convert pytorch_model.bin, load it with transformers and call save_pretrained."
            )
        places = read_json(folder / INDEX).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name or "\0" in name for name in names):
            raise Refused(f"{KEY}: the weight_map of {folder / INDEX} must name files beside it.")
        folder = self._fetch(tuple(names))
        for name in names:
            if not (folder / name).is_file():
                raise Refused(f"{KEY}: {self.name} lacks {name}. Fetch it again.")
        return [folder / name for name in names]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(json.dumps(self.config, sort_keys=True).encode())
        for path in self.weight_files:
            for block in read_ahead(path):
                digest.update(block)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.config)
        write_json(folder / GENERATION, self.generation)
        record = {"format": _FORMAT, "commit": self.commit, "tokens": self.named_tokens}
        write_json(folder / RECORD, record | {"strict": True})

    def _fetch(self, names: tuple[str, ...], any_will_do: bool = False) -> Path:
        """The folder with `names`. If they were downloaded before, the hub isn't asked."""
        if self.commit is None:
            if not Path(self.name).is_dir():
                raise Refused(f"{KEY}: there is no folder {self.name}.")
            return Path(self.name)
        from huggingface_hub import try_to_load_from_cache

        cached = [try_to_load_from_cache(self.name, name, revision=self.commit) for name in names]
        found = [path for path in cached if isinstance(path, str)]
        if found and (any_will_do or len(found) == len(names)):
            return Path(found[0]).parent
        return fetch_snapshot(self.name, names, key=KEY, revision=self.commit)
