"""Acting on an encoder's tasks: the parts of DQN that need no Ray, and tabular planning.

Both ways of learning a policy end in `policies` and `agent`.

- DQN: `exploration` (with `archive`) collects steps, `replay` and `counterfactuals` sample them,
  and `evaluation` decides when to stop. The network is trained in `distributed/dqn.py`.
- Planning: `systematic_exploration` (with `frontier`) fills a `transition_log`, and
  `task_exploration` extends that to every task. `planning` then solves the `tabular_model`, and
  tests the result with `plan_check` and `markov_test`.
"""
