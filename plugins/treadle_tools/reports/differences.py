"""The settings in which runs differ, with those first that best tell them apart."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from treadle.config.identity import OPERATIONAL_SLOTS
from treadle_tools.keys import is_under
from treadle_tools.reports.summary import Summary
from treadle_tools.reports.tables import setting_text, shown_path


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """One that only some components have must differ among those."""
    known = [run for run in runs if run.settings]
    keys = dict.fromkeys(key for run in known for key in run.settings)

    def differs(key: str) -> bool:
        values = [_value(run, key) for run in known if key in run.settings]
        is_callback = key.startswith("callbacks.") and key.count(".") == 1
        return len(set(values)) > 1 or (is_callback and len(values) < len(known))

    return sorted(filter(differs, keys), key=lambda key: key.split(".")[0] in OPERATIONAL_SLOTS)


def telling_settings(runs: Sequence[Summary], keys: Sequence[str]) -> list[list[str]]:
    """For each run, its `KEY=VALUE` for the differing `keys`, the most telling first.

    A run's name already tells its recipe. So what counts most is where it departs from the other
    runs of that recipe, then what changes results, and then what was given as an override.
    """
    relatives = Counter(run.recipe for run in runs)
    sharing = Counter((run.recipe, key, _value(run, key)) for run in runs for key in keys)

    def of_run(run: Summary) -> list[str]:
        def precedence(key: str) -> tuple[bool, bool, bool, bool, int]:
            alike = sharing[run.recipe, key, _value(run, key)]
            return (
                key != "run.parent",
                alike == relatives[run.recipe],
                is_under(key, [*OPERATIONAL_SLOTS, *run.operational]),
                key not in run.overridden,
                alike,
            )

        present = [key for key in keys if run.settings.get(key) is not None]
        return [f"{key}={_brief(run.settings[key])}" for key in sorted(present, key=precedence)]

    return [of_run(run) for run in runs]


def _value(run: Summary, key: str) -> str:
    return json.dumps(run.settings.get(key), default=str)


def _brief(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_brief, value))}]"
    if isinstance(value, str) and value.startswith("/"):
        return shown_path(Path(value))
    return setting_text(value)
