"""Plots of policies and episodes."""
