"""Applies overrides in Hydra's grammar. The type of the key decides how its value is read."""

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from treadle import tools
from treadle.config import registry
from treadle.config.schema import REQUIRED, Type, signature_of
from treadle.config.settings import LENGTH_KEYS
from treadle.config.tree import PLUGIN, SLOTS, Node, plain, target_of
from treadle.contracts.component import Mark
from treadle.errors import Refused, did_you_mean

_FORM = re.compile(r"(\+{1,2}|~)?([^=\s.+~][^=]*?)(?:=(.*))?", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NAMED_ENTRIES = (("filters",), ("phases",))

Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]
"""Lines as on the command line, or values by key: `{"optimizer.lr": 1e-3}`."""


def as_lines(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={spelled(value, key)}" for key, value in overrides.items()]
    if isinstance(overrides, str):  # One override, and not one for each of its letters.
        return [overrides] if overrides else []
    return list(overrides)


def spelled(value: Any, key: str) -> str:
    """`value` in Hydra's grammar, such that `read` gives it back."""
    if hasattr(value, "tolist"):  # One of numpy's or torch's.
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{k}:{spelled(v, key)}" for k, v in value.items()) + "}"
    if isinstance(value, Sequence):
        return "[" + ",".join(spelled(item, key) for item in value) + "]"
    raise Refused(
        f"{key}: an override can't hold a {type(value).__name__}. Give a plugin's name and then "
        "its settings, or use recipe.replace()."
    )


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    text: str | None
    """The value as typed, or None to drop the key."""

    @classmethod
    def parse(cls, line: str) -> "Override":
        match = _FORM.fullmatch(line)
        if line.startswith("-"):
            word = line.lstrip("-").partition("=")[0].replace("-", "_")
            hint = tools.suggestions.section_for(word) or tools.suggestions.translate(word)
            advice = f"see --help. Settings are written KEY=VALUE. {hint}"
            raise Refused(f"No option {line}: {advice}".rstrip())
        if not match or (match[3] is None and match[1] != "~"):
            raise Refused(f"'{line}' is not an override. Write KEY=VALUE, as in train.steps=100.")
        path = tuple(match[2].split("."))
        if match[2] in SLOTS and not SLOTS[match[2]].kind and match[1] != "~":
            raise Refused(f"{match[2]} is a section, not a key. Write {match[2]}.KEY=VALUE.")
        if path[0] not in SLOTS:
            raise tools.suggestions.unknown_section(match[2])
        return cls(path, None if match[1] == "~" else match[3])

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def drops_entry(self) -> bool:
        """Whether it drops a callback, a filter or a phase, which have names of the user's own."""
        is_callback = self.path[:-1] == ("callbacks",)
        return self.text is None and (is_callback or self.path[-2:-1] in _NAMED_ENTRIES)


def apply(tree: Node, overrides: Iterable[Override], folder: Path) -> None:
    """Change `tree` in place. Shorter keys go first, so a swap precedes its own settings."""
    ordered: list[Override] = []
    for override in overrides:
        if override.drops_entry:  # The settings that it was given go with it.
            ordered = [each for each in ordered if not each.key.startswith(f"{override.key}.")]
        ordered.append(override)
    ordered.sort(key=lambda override: len(override.path))
    lengths = [("train", key) for key in LENGTH_KEYS]
    for override in ordered:
        holder, name, expected = find(tree, override.path)
        if override.text is None:
            _drop(holder, name, override)
            continue
        value = plain(read(override.text, expected, override.key), expected, folder, override.key)
        if override.path in lengths and value is not None:
            holder.update(dict.fromkeys(LENGTH_KEYS))
        holder[name] = value


def find(tree: Node, path: tuple[str, ...]) -> tuple[Any, Any, Type]:
    """The dict or list that holds `path`, the key within it, and the type that the key takes."""
    holder: Any = tree
    name: Any = path[0]
    expected, default = SLOTS[name], REQUIRED
    for depth, part in enumerate(path[1:], 1):
        above, key = ".".join(path[:depth]), ".".join(path[: depth + 1])
        if isinstance(holder, dict) and holder.get(name) is None:
            if default not in (REQUIRED, None):
                holder[name] = plain(default, expected, None, above)
            elif expected.kind is None and (expected.record or expected.value):
                holder[name] = {}
            else:
                add = f" To add it: +{above}={name if path[0] == 'callbacks' else 'PLUGIN'}"
                hint = did_you_mean(name, (k for k in holder if not k.startswith("_")))
                raise Refused(f"{key}: there is no {above}. {hint}{add if expected.kind else ''}")
        holder, name, default = holder[name], part, REQUIRED
        if target := target_of(holder, expected):
            signature = signature_of(target)
            if not signature.accepts(part):
                raise tools.suggestions.unknown_setting(key, target, holder, ".".join(path))
            expected = signature.type_of(part)
            default = signature.settings[part].default if part in signature.settings else REQUIRED
        elif isinstance(holder, list) and part.isdigit() and int(part) < len(holder):
            name, expected = int(part), expected.item or Type()
        elif isinstance(holder, dict):
            expected = expected.value or Type()
        else:
            raise Refused(f"{key}: no such key, because {above} is {holder!r}.")
    return holder, name, expected


def read(text: str, expected: Type, key: str) -> Any:
    """The value that `text` spells for a key of this type."""
    if text in ("null", "None") and (expected.optional or not expected.is_text):
        return None
    if expected.kind and not text.startswith("{"):
        try:
            return {PLUGIN: registry.find(expected.kind, _unquoted(text)).qualified_name}
        except Refused as error:
            raise Refused(f"{key}: {error}") from None
    if (item := expected.item) and item.is_text:
        return _read_texts(text, item)
    if expected.is_text and not item:
        return _unquoted(text)
    try:
        parsed = _parser().parse_override(f"key={text}")
    except HydraException:
        return text
    if not parsed.is_sweep_override():
        return parsed.value()
    if item and getattr(parsed.value(), "simple_form", False):
        return _parser().parse_override(f"key=[{text}]").value()
    raise Refused(f"{key} takes one value, not {text}. To try several, use `treadle sweep`.")


def split_commas(text: str) -> list[str]:
    """The parts of `text` between the commas that are outside quotes and brackets, as typed."""
    parts, depth = [""], 0
    for token in re.findall(rf"(?:(?<=[,\[({{:\s])|^)(?:{_QUOTED})|.", text, re.DOTALL):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}") and depth > 0)
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _read_texts(text: str, item: Type) -> list[str]:
    if item.marked(Mark.PATH) or item.marked(Mark.PATH_OR_NAME):
        # A comma that lies in the name of an existing file or folder separates nothing.
        stem = re.split(r"[*?]", text)[0]
        folder = os.path.dirname(stem)  # noqa: PTH120
        if os.path.lexists(text) or (
            "," in folder and "," not in text[len(folder) :] and os.path.lexists(folder)
        ):
            return [text]
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return [_unquoted(part) for part in split_commas(text) if part]


def _unquoted(text: str) -> str:
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text
    try:
        return str(_parser().parse_override(f"key={text}").value())
    except HydraException:
        return text[1:-1]


def _drop(holder: Any, name: Any, override: Override) -> None:
    """Remove an entry. A slot or setting that is removed gets its default."""
    if isinstance(holder, list) or name in holder:
        del holder[name]
    elif override.drops_entry:
        noun = override.path[-2].removesuffix("s")
        raise Refused(f"~{override.key}: no such {noun}. {did_you_mean(name, holder)}")


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()
