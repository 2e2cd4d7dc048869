"""The commands for rewards that depend on history, one file each, and their report."""
