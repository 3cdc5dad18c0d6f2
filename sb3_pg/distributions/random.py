"""Random numbers for compiled code, identical to those that the same NumPy generator returns in Python."""

import numpy as np

from sb3_pg.jit import Indices, Record, kernel
from sb3_pg.jit.random import buffered_bounded_lemire_uint32, random_interval


class RandomGenerator(Record):
    """Exposes a NumPy ``Generator`` to compiled code."""

    supports_any_dtype = True
    rng: np.random.Generator

    @kernel
    def uniform(self) -> float:
        """Return a uniform sample from [0, 1), as ``rng.random()`` does."""
        return self.rng.random()

    @kernel
    def normal(self) -> float:
        """Return a standard normal sample, as ``rng.standard_normal()`` does."""
        return self.rng.standard_normal()

    @kernel
    def sample_integer(self, count: int) -> int:
        """Return a uniform integer in [0, ``count``), as ``rng.integers(count)`` does. ``count`` must be below 2³²."""
        return buffered_bounded_lemire_uint32(self.rng.bit_generator, count - 1) if count > 1 else 0

    @kernel
    def permutation(self, count: int) -> Indices:
        """Return a random permutation of ``range(count)``, as ``rng.permutation(count)`` does."""
        order = np.empty(count, np.int64)
        for i in range(count):
            order[i] = i
        for i in range(count - 1, 0, -1):
            j = np.int64(random_interval(self.rng.bit_generator, i))
            order[i], order[j] = order[j], order[i]
        return order
