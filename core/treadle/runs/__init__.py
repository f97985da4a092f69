"""Run folders: what is in one, and who may write to it."""
