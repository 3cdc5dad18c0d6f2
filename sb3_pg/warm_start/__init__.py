"""Initialization of a policy from an existing controller."""
