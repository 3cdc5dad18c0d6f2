"""Compiled ports of Gymnasium's classic-control environments."""
