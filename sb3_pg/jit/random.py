"""Numba's implementations of the integer samplers of ``numpy.random.Generator``.

Calling them directly compiles much faster than ``Generator.integers`` and ``Generator.permutation``.
"""

from numba.np.random.random_methods import buffered_bounded_lemire_uint32, random_interval

__all__ = ["buffered_bounded_lemire_uint32", "random_interval"]
