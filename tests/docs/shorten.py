"""What the docs' test adds to a command, so that it trains for a moment."""

from pathlib import Path

TAKE_A_RECIPE = ("train", "check", "prepare", "show", "lock", "sweep")
SHORT = {"train.steps": 4, "train.eval_tokens": 256}
LENGTHS = ("train.steps", "train.tokens", "train.epochs")


def shortened(arguments):
    """Keys that the command sets itself are left as they are."""
    if len(arguments) < 2 or arguments[0] not in TAKE_A_RECIPE or Path(arguments[1]).is_dir():
        return arguments
    given = {word.partition("=")[0].lstrip("+~") for word in arguments}
    if given & {*LENGTHS}:
        given |= {*LENGTHS}
    return [*arguments, *(f"{key}={value}" for key, value in SHORT.items() if key not in given)]
