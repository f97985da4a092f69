"""What the docs' test changes in a command, so that it trains for a moment."""

import re

SHORT = {"train.steps": 4, "train.eval_tokens": 256}
LENGTHS = {"train.steps", "train.tokens", "train.epochs"}


def shortened(arguments):
    """A length that the command gives is cut to a twentieth, so longer runs stay longer."""
    if arguments[:1] not in (["train"], ["sweep"], ["lock"]) and "--locked" not in arguments:
        return arguments
    words = [
        re.sub(r"^train\.steps=(\d{3,})$", lambda m: f"train.steps={int(m[1]) // 20}", word)
        for word in arguments
    ]
    given = {word.partition("=")[0].lstrip("+~") for word in words}
    given |= LENGTHS if given & LENGTHS else set()
    return [*words, *(f"{key}={value}" for key, value in SHORT.items() if key not in given)]
