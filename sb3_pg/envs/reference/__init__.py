"""Small problems with known solutions."""
