"""Projections, windows, grids and zones."""
