"""From a recipe and overrides to one resolved, validated config.

Recipes are written with hydra-zen and overridden in Hydra's grammar, but the config in between is
a tree of plain values. Nothing in it is interpolated, so a user's text stays text.
"""
