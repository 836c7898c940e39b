"""Solvers, which turn a model into a value function and a policy."""
