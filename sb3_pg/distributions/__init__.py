"""Action distributions and random numbers."""
