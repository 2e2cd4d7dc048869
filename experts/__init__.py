"""Experts, which judge episodes in private, and how the learner talks to them."""
