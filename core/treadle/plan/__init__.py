"""What a run will do, and the record of what it was made with."""
