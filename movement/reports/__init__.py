"""The reports of the movement commands."""
