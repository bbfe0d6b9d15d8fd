"""Configs as the user gives them, and the checks that a run is resumed with what it began with."""
