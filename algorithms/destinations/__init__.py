"""Forecasting where a trip is heading: the gated cell, with a head on the destination.

It follows the Salzburg study of *Trajectory Representation Learning for Multi-Task NMRDPs
Planning*. Read `steps` for the data, then `features` and `model` for the forecast,
`batches` and `training` for the learning, and last `evaluation` and `sharing`.
"""
