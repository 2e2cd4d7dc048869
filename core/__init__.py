"""Errors, options, seeds, progress and pages: what every other folder uses."""
