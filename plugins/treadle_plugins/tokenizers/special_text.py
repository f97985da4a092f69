"""Keeps the text of a special token from becoming that token.

The `tokenizers` library can be told not to look for special tokens. But one that is also an entry
of the vocabulary can still be reached as an ordinary piece: a unigram model matches `<s>` so.
"""

from collections.abc import Callable, Collection
from typing import Any

from treadle_plugins.tokenizers.definition import Definition


def reachable(definition: Definition, encode: Callable[[str], list[int]]) -> list[str]:
    """The special tokens that their own text would give."""
    model = definition.spec["model"]
    # A token of one character is the only spelling that the character has.
    special = {token: index for token, index in definition.special_tokens.items() if len(token) > 1}
    if isinstance(model["vocab"], list):  # A unigram model can match each of its pieces.
        return [token for token, index in special.items() if index < len(model["vocab"])]
    return [
        token
        for token, index in special.items()
        if token in model["vocab"]
        and token != model.get("unk_token")
        and index in encode(f"a {token} a{token}a\n{token}")
    ]


def hiding(definition: Definition, tokens: Collection[str]) -> dict[str, Any]:
    """The definition's `spec`, in which `tokens` keep their ids under names that no text has."""
    names = {token: f" \U0010ffff hidden {definition.ids[token]} \U0010ffff" for token in tokens}
    model = dict(definition.spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(token, token): i for token, i in model["vocab"].items()}
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            [left, right]
            for left, right in definition.merges
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
    added = [
        {**token, "content": names.get(token["content"], token["content"])}
        for token in definition.added
    ]
    return {**definition.spec, "model": model, "added_tokens": added}
