"""Makes users' compiled code follow the arithmetic of Python and NumPy."""
