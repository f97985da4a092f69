"""The built-in stages that follow training."""
