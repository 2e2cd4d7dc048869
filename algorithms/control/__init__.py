"""Acting on the task state: policies and planning."""
