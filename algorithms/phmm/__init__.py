"""The partially hidden Markov model: its sampler, its forecasts, and Markov baselines."""
