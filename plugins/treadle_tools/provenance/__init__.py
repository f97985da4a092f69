"""What a run was made with, and whether that still holds: `lock` and `replay`."""
