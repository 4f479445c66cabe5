"""Removing the nuisance parameters: the path solver, the curves that stand on it, and their intervals."""
