"""Experts, and the similarity batches that they emit."""
