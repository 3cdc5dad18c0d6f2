"""A function f(x; θ), its derivatives, and parameter-sized buffers, on NumPy arrays."""

from sb3_pg.approximators.base import Approximator
from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.approximators.tape import Tape

__all__ = ["Approximator", "GradientBuffer", "Tape"]
