"""What each step trains on, across phases and after a branch: its sizes and its samples."""
