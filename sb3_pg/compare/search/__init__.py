"""Hyperparameter sweeps and tuning."""
