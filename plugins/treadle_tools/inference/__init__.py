"""Uses a trained model in one process: evaluation, generation and export."""
