"""The partially hidden Markov model (PHMM) of Jitta and Klami, with a hierarchical Dirichlet prior.

A visit has an observed cell, observed features and a hidden state. Its *outcome* is the next cell,
or leaving. The state depends on the previous state and the last two cells, the features on the
state, and the outcome on the state and the last few cells.

Start with `training`, which is a whole fit, step by step. The other modules are:

- Data: `sequences`, `histories`.
- Sampling: `sampler` is one sweep, made of `seating`, `emissions`, `beam`, `split_merge` and
  `weights`. `initialisation` starts a chain, and `chains` runs several.
- Results: `posterior`, `sharing`, `patterns`, `journeys`, `evaluation`.
- Next cells: `predictive`, `filtering`, `forecasts`.
- People who return: `returning`, `return_training`.
- Arrival times: `habits`, `arrivals`, `arrival_counts`.

Shapes use N visits, D features, P sufficient statistics, S cells, K states, H histories, E events,
M posterior draws and the order O. The habits add R fits, G habits and A contexts.
"""
