"""Compiles the methods and parameters of a CompiledEnv."""
