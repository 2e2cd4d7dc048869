"""Acting on an encoder's tasks: the parts of DQN that need no Ray, and tabular planning.

Both ways of learning a policy end in `policies` and `agent`.

- DQN: `exploration` collects steps, `replay` samples them, and `evaluation` decides when to stop.
  The network is trained in `distributed/dqn.py`.
- Planning: `systematic_exploration` fills a `transition_log`. `planning` extends that to every
  task, solves the `tabular_model`, and tests the result with `plan_check`.
"""
