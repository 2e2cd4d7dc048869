"""Memories that are too large for a table of tasks: delay lines, counters, stacks and the like.

`register.py` defines them, `candidates.py` lists those that suit some episodes, and `selection.py`
finds the few that predict a reward or an expert's groups.
"""
