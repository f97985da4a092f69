"""Treadle's own commands, stages and checks. Unlike plugins, they may import all of the core."""
