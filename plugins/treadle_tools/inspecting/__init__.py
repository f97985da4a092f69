"""What `treadle data` finds in a recipe's prepared data, and how it is shown."""
