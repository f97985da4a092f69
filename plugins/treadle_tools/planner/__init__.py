"""The layout planner, behind `treadle check --layouts`."""
