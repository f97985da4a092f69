"""What a rank's process does before it imports torch, and how it gets the imports over with."""
