"""`treadle.check`, `evaluate`, `generate`, `export` and `sweep`, which the commands also call.

Each result's `to_dict()` is what its command prints with `--json`.
"""
