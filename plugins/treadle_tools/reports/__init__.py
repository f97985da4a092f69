"""Lists, compares and draws runs. Nothing here executes what a run folder holds."""
