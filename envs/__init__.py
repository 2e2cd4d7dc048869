"""Gymnasium environments, their example experts, wrappers and simulators."""
