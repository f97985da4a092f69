"""A tokenizer as data: the contents of the files that transformers reads, and our framing."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle import Refused
from treadle.data import digest

FRAMING_FILE = "treadle_tokenizer.json"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
"""How an added token is matched in text."""

_FORMAT = 1


def steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, without nesting."""
    if stage and stage["type"] == "Sequence":
        for children in stage.values():
            if isinstance(children, list):
                for child in children:
                    yield from steps(child)
    elif stage:
        yield stage


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"tokenizer: can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise Refused(f"tokenizer: {path} is not text in UTF-8 ({error}). Save it so.") from None


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise Refused(f"tokenizer: can't read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(
            f"tokenizer: {path} is not valid JSON ({error}). Correct it if it was edited, or else "
            "fetch it again; in a git clone, with `git lfs pull`."
        ) from None
    if not isinstance(value, dict):
        raise Refused(f"tokenizer: {path} should hold a JSON object.")
    return value


@dataclass(frozen=True)
class Definition:
    spec: dict[str, Any]
    """The content of `tokenizer.json`."""
    config: dict[str, Any] = field(default_factory=dict)
    """The content of `tokenizer_config.json`, with the chat template."""
    start: str | None = None
    end: str | None = None
    stops: tuple[str, ...] = ()
    """Further tokens at which generation stops, such as the end of a chat's turn."""
    unhashed: tuple[str, ...] = ()
    """Special tokens whose `FLAGS` the fingerprint leaves out. They change only prompts."""
    hides_special: bool = True
    """False in runs from before special tokens were taken out of the vocabulary's reach."""

    @cached_property
    def ids(self) -> dict[str, int]:
        vocab = self.spec["model"]["vocab"]
        if isinstance(vocab, list):  # A unigram model lists tokens with their scores.
            vocab = {token: index for index, (token, _) in enumerate(vocab)}
        return {**vocab, **{token["content"]: token["id"] for token in self.added}}

    @property
    def added(self) -> list[dict[str, Any]]:
        return self.spec.get("added_tokens") or []

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.added if token["special"]}

    @property
    def merges(self) -> list[list[str]]:
        merges = self.spec["model"].get("merges", [])
        return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]

    @property
    def is_byte_level(self) -> bool:
        stages = (self.spec.get(name) for name in ("pre_tokenizer", "decoder"))
        return any(step["type"] == "ByteLevel" for stage in stages for step in steps(stage))

    def named(self, role: str) -> str | None:
        """The token that the config gives a role, such as `pad_token`."""
        token = self.config.get(role)
        return token if token in self.ids else None

    @property
    def unknown_token(self) -> str | None:
        """What stands for text that the vocabulary can't spell."""
        model = self.spec["model"]
        if model.get("unk_id") is not None:
            return str(model["vocab"][model["unk_id"]][0])
        return model["unk_token"] if model.get("unk_token") in self.ids else None

    def leading_token(self) -> str | None:
        """The special token that transformers puts before a text."""
        for step in steps(self.spec.get("post_processor")):
            if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
                name = step["single"][0]["SpecialToken"]["id"]
                return str(step["special_tokens"][name]["tokens"][0])
            if "cls" in step:
                return str(step["cls"][0])
        return None

    def with_framing(self, start: str | None, end: str | None) -> Definition:
        """With other framing. Prompts made by transformers then begin as documents do."""
        spec = self.spec
        if start != self.start and self.leading_token() in (None, self.start):
            spec = {**spec, "post_processor": start and self._prefixing(start)}
        elif start and self.leading_token() is None:
            spec = {**spec, "post_processor": self._prefixing(start)}
        return replace(self, spec=spec, start=start, end=end)

    def for_encoder(self) -> Definition:
        """With which transformers frames a text as masked LM does: `[CLS] … [SEP]`."""
        cls, sep = self.named("cls_token"), self.named("sep_token")
        if cls is None or sep is None or self.leading_token() == cls:
            return self
        markers = {"cls": [cls, self.ids[cls]], "sep": [sep, self.ids[sep]]}
        framing = {"type": "BertProcessing", **markers}
        return replace(self, spec={**self.spec, "post_processor": framing})

    def _prefixing(self, token: str) -> dict[str, Any]:
        def text(name: str, kind: int) -> list[dict[str, Any]]:
            marker = {"SpecialToken": {"id": token, "type_id": kind}}
            return [marker, {"Sequence": {"id": name, "type_id": kind}}]

        return {
            "type": "TemplateProcessing",
            "single": text("A", 0),
            "pair": text("A", 0) + text("B", 1),
            "special_tokens": {token: {"id": token, "ids": [self.ids[token]], "tokens": [token]}},
        }

    @cached_property
    def fingerprint(self) -> str:
        model = {**self.spec["model"], "merges": self.merges}
        stages = [self.spec.get(name) for name in ("normalizer", "pre_tokenizer")]
        cleared = dict.fromkeys(FLAGS, False)
        added = [
            each | cleared if each["content"] in self.unhashed else each for each in self.added
        ]
        return digest(model, stages, added, self.start, self.end)

    def save(self, folder: Path) -> None:
        # A model's own tokenizer class rebuilds the pipeline from the vocabulary, and may get it
        # wrong (SmolLM2 loses its splitting of digits). The generic one runs tokenizer.json as is.
        config = {**self.config, "tokenizer_class": "PreTrainedTokenizerFast"}
        if (self.spec.get("pre_tokenizer") or {}).get("add_prefix_space"):
            config["add_prefix_space"] = True  # Or transformers 4 turns it off.
        framing: dict[str, Any] = {"format": _FORMAT, "start": self.start, "end": self.end}
        framing |= {"unhashed": self.unhashed, "hides_special": self.hides_special}
        if self.stops:
            framing["stops"] = self.stops
        for name, value, indent in (
            ("tokenizer.json", self.spec, None),
            ("tokenizer_config.json", config, 2),
            (FRAMING_FILE, framing, 2),
        ):
            text = json.dumps(value, ensure_ascii=False, indent=indent)
            (folder / name).write_text(text + "\n", encoding="utf-8")

    @staticmethod
    def load(folder: Path) -> Definition:
        """Reopen what `save` wrote."""
        spec = read_object(folder / "tokenizer.json")
        config = read_object(folder / "tokenizer_config.json")
        return Definition(spec, config, **read_framing(folder))


def read_framing(folder: Path) -> dict[str, Any]:
    """The fields of a saved `Definition` that transformers' files have no place for."""
    framing = read_object(folder / FRAMING_FILE)
    if framing["format"] > _FORMAT:
        raise Refused(f"tokenizer: {folder} was saved by a newer Treadle. Upgrade to read it.")
    return {
        "start": framing["start"],
        "end": framing["end"],
        "stops": tuple(framing.get("stops", ())),
        "unhashed": tuple(framing.get("unhashed", ())),
        "hides_special": framing.get("hides_special", False),
    }
