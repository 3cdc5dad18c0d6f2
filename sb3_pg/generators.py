"""Isolation of sb3_pg's random sampling from the global generators, which SB3 and user code share."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from numpy.random.mtrand import get_bit_generator, set_bit_generator

#: Held by all code of this package that seeds, replaces or samples from a global generator, so that a model's
#: initialization depends only on its own seed, even if other threads build models concurrently.
GLOBAL_GENERATOR_LOCK = threading.RLock()


@contextmanager
def redirect_global_generator(rng: np.random.Generator) -> Iterator[None]:
    """Redirect NumPy's global generator to ``rng``, for user code that calls ``np.random``."""
    with GLOBAL_GENERATOR_LOCK:
        bit_generator, state = get_bit_generator(), np.random.get_state(legacy=False)
        set_bit_generator(rng.bit_generator)
        try:
            yield
        finally:
            set_bit_generator(bit_generator)
            if state["has_gauss"]:  # Replacing the bit generator discards the cached Gaussian sample.
                np.random.set_state(state)


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the global random generators on exit. Building and seeding a model advances them.

    GPU generators are included only if CUDA is already initialised, whereas torch's ``fork_rng`` would initialise it.
    """
    with GLOBAL_GENERATOR_LOCK:
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        torch_states = [
            (generator, generator.get_state()) for generator in (th.default_generator, *th.cuda.default_generators)
        ]
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in torch_states:
                generator.set_state(state)


def seed_global_generators(seed: int) -> None:
    """Seed the generators of Python, NumPy and torch's CPU. SB3's ``set_random_seed`` seeds every GPU too."""
    random.seed(seed)
    np.random.seed(seed)
    th.default_generator.manual_seed(seed)
