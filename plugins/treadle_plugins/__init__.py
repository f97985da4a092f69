"""The built-in plugins. They use only what any other package may use."""
