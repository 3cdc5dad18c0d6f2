"""Loading of trained policies, and recording of episodes with any controller."""
