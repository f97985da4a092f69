"""Chains: steps that train, merge, evaluate and export, from one recipe file."""
