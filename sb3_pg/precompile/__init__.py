"""Compiles all stock kernels ahead of time, for a wheel or for this machine. It needs neither torch nor SB3."""
