"""Measurement of the bias and variance of a model's gradient estimator."""
