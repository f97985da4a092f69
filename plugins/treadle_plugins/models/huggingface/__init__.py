"""Reading and writing models in Hugging Face's format."""
