"""Transitions, batches, returns, running statistics and linear solvers, on NumPy arrays."""
