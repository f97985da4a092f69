"""What each rank runs. Start reading at trainer.py."""
