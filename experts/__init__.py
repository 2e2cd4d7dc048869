"""Experts, which judge episodes in private, and the requests that the learner may send them.

`expert.py` holds the public `Expert`, and `reward.py` finds tasks from a reward function alone.
On the expert's side, `worker.py` judges the episodes that one of `episode_sources.py` supplies.
On the learner's side, `client.py` is the interface to any kind of expert.
"""
