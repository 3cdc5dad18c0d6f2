"""The base class that shares a torch module's parameter memory with the kernels."""

from collections.abc import Iterable

import torch as th
from torch import nn

from sb3_pg.approximators import Approximator


class ModuleApproximator(Approximator):
    """A torch module as a function of NumPy arrays.

    The module's tensors are moved into one flat array: the trainable parameters first, in the order of
    ``module.parameters()``, and then the rest.
    """

    def __init__(self, module: nn.Module, constants: Iterable[th.Tensor] = ()):
        self.module = module
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        tensors = [
            *self.parameters,
            *(parameter for parameter in module.parameters() if not parameter.requires_grad),
            *constants,
        ]
        self.size = sum(parameter.numel() for parameter in self.parameters)
        self._storage = th.cat([tensor.detach().reshape(-1) for tensor in tensors])
        if self._storage.dtype not in (th.float32, th.float64):
            raise ValueError(f"Weights must be float32 or float64, not {self._storage.dtype}")
        self._offsets: dict[int, int] = {}
        start = 0
        for tensor in tensors:
            self._offsets[id(tensor)] = start
            tensor.data = self._storage[start : start + tensor.numel()].view(tensor.shape)
            start += tensor.numel()
        #: θ, followed by the frozen weights.
        self.flat = self._storage.cpu().numpy()
        self.dtype = self.flat.dtype

    def _get_offset(self, tensor: th.Tensor | None) -> int:
        """Return the index of ``tensor`` in ``flat``, or ``len(flat)`` if it is None."""
        return len(self.flat) if tensor is None else self._offsets[id(tensor)]
