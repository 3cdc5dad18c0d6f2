"""The interface of a function approximator."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.approximators.tape import Tape


class Approximator(ABC):
    """A differentiable function f(x; θ) of NumPy arrays.

    θ is the first ``size`` entries of ``flat``. The remaining entries are frozen weights, which no step can change.
    """

    name: ClassVar[str]
    flat: np.ndarray
    size: int
    dtype: np.dtype
    #: Whether the module consists of supported layers, even if a hook or a device forces it to use autograd.
    has_supported_layers = True
    #: Whether parameter-sized vectors are sparse.
    sparse: ClassVar[bool] = False
    #: Whether ``get_weights()`` returns the module's own memory.
    on_host = True
    _shared_tape_capacity = -1

    @abstractmethod
    def create_tape(self, capacity: int, weights: np.ndarray | None = None) -> Tape:
        """Create a tape for batches of at most ``capacity`` inputs.

        :param weights: Weights to use instead of ``self.flat``, with the same layout, such as a target network's.
        """

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Tape]:
        """Return f(x), of shape (n, outputs), and a new tape of that forward pass."""
        tape = self.create_tape(len(x))
        return tape.run(np.ascontiguousarray(x, self.dtype)), tape

    def get_shared_tape(self, capacity: int) -> Tape:
        """Return a cached tape of at least ``capacity`` rows. It is shared, so it is valid until the next call."""
        if capacity > self._shared_tape_capacity:
            self._shared_tape, self._shared_tape_capacity = self.create_tape(capacity), capacity
        return self._shared_tape

    def get_weights(self) -> np.ndarray:
        """Return a view of θ, of shape (size,). After writing to it, call ``commit_weights``."""
        return self.flat[: self.size]

    def commit_weights(self) -> None:  # noqa: B027
        """Copy the array of ``get_weights()`` to the module. On the CPU they share memory, so this does nothing."""

    def assign_weights(self, weights: np.ndarray) -> None:
        """Set θ to ``weights``, of shape (size,)."""
        self.flat[: self.size] = weights
        self.commit_weights()

    def evaluate_with_weights(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return f(x; ``weights``), of shape (n, outputs), and restore θ. It overwrites the shared tape."""
        original_weights = self.get_weights().copy()
        try:
            self.assign_weights(weights)
            return self.get_shared_tape(len(x)).run(x).copy()
        finally:
            self.assign_weights(original_weights)

    def create_gradient_buffer(self, rows: int = 1) -> GradientBuffer:
        """Return a zeroed buffer of shape (``rows``, size)."""
        return GradientBuffer(rows, self.size, self.dtype, self.sparse)

    def compute_jacobian(self, tape: Tape, c: np.ndarray) -> np.ndarray:
        """Return cᵀ ∂f/∂θ of each sample, as a dense matrix of shape (n, size). ``c`` has shape (n, outputs)."""
        buffer = self.create_gradient_buffer(len(c))
        tape.pullback(c, buffer)
        return buffer.data
