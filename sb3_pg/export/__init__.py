"""Export of a policy to a file that runs without sb3_pg."""
