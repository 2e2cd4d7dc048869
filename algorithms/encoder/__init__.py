"""The trajectory encoder of *Trajectory Representation Learning for Multi-Task NMRDPs Planning*.

Equation numbers in this package are that paper's. A trained encoder (`encoder.py`) is codecs
(`codec.py`) feeding memories (`memory.py`), and needs NumPy alone. Its training starts in
`training.py`, loops in `rounds.py`, and updates a torch cell in `match.py` or `contrastive.py`.
"""
