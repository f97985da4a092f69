"""Fused operations that the model families share. Each has a plain twin."""
