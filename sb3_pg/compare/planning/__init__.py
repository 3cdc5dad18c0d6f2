"""Resolve and validate the algorithms and environments of a comparison."""
