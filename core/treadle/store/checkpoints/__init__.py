"""Sharded checkpoints of safetensors and JSON. docs/formats.md describes the files."""
