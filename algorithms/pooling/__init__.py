"""Pooling experts: which of them share a task machine, and what that machine is."""
