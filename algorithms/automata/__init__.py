"""Inferring task machines from experts' similarity batches and from reward functions.

`clustering.py` is the entry point for batches. It uses `state_merging.py` for experts that never
contradict themselves, and `search.py` for the others. Reward functions go to
`discrimination_tree.py`, and observed rewards to `outcome_search.py`.
"""
