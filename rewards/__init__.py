"""The commands for rewards that depend on history: train, compare, sweep, judge, serve and export.

Each command has one file, and `train.py` is the place to start. They share `options.py`,
`problem.py` (the checked input), `startup.py` (the experts' processes), `encoding.py` (learning the
encoder), `policies/` (learning a policy on it), `results.py` and `report.py`.

They import torch, RLlib and Matplotlib inside the functions that need them. Those imports take
seconds, and a mistake in the input should be reported first.
"""
