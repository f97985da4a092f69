"""Runs tasks on a model, for `treadle eval --task` and during training."""
