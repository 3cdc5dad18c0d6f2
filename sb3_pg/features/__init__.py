"""Compiled observation preprocessing and feature maps. ``policies/features`` has their torch modules."""
