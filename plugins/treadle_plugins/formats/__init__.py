"""Work on models that are stored as Hugging Face folders: merging them, and writing GGUF."""

__all__: list[str] = []
