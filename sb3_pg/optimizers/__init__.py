"""Learners and their step rules."""
