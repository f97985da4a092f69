"""What a plugin implements: one module for each slot of a recipe."""
