"""For `make lowest`: prints a pin for each dependency, at its lowest stated version."""

import re
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


def pins():
    for requirement in tomllib.loads(PROJECT.read_text())["project"]["dependencies"]:
        match = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
        if match is None:
            raise ValueError(f"{requirement} states no lowest version.")
        yield f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    print(*pins(), sep="\n")
