"""Copies of known similarity, and items in disguise, for testing filters."""

import re


def shingles(text, n=5):
    """An independent reading of what `near_duplicates` compares, for spaced text and Chinese."""
    words = re.findall(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+", text.lower())
    return {tuple(words[start : start + n]) for start in range(len(words) - n + 1)}


def jaccard(first, second):
    return len(first & second) / max(len(first | second), 1)


def edited(text, similarity, chance):
    """A copy with words replaced, dropped and added until one more edit would take it below."""
    original, pieces = shingles(text), re.findall(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+|\s+", text)
    edits = max(int(len(original) * (1 - similarity) / 16), 1)
    while True:
        trial = list(pieces)
        for _ in range(edits):
            at, word = chance.randrange(len(trial)), f" w{chance.getrandbits(30)} "
            trial[at] = chance.choice([word, " ", trial[at] + word])
        if jaccard(original, shingles("".join(trial))) >= similarity:
            pieces = trial
        elif edits == 1:
            return "".join(pieces)
        edits = max(edits // 2, 1)


def disguised(text, chance):
    """In another case, with other spaces between words and around punctuation."""
    text = chance.choice([str.upper, str.lower, str.title, str.swapcase])(text)
    text = re.sub(
        r"[,.?=+()，。]", lambda found: chance.choice(["{}", " {} "]).format(found[0]), text
    )
    return re.sub(r"\s+", lambda _: chance.choice([" ", "  ", "\n", "\t", "\r\n", "\xa0"]), text)
