"""Inferring task machines from similarity batches and from reward functions."""
