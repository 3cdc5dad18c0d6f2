"""The base classes of feature maps, which have a NumPy or torch implementation and a compiled one for training."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from torch import nn

from sb3_pg.jit import Record

#: A NumPy array or a torch tensor.
Array = Any


class HostModule(nn.Module):
    """A module whose buffers stay on the CPU and keep their dtype when ``.to()`` is called on the policy.

    A state dict stores them concatenated, as one float64 tensor named ``values``, because torch's serialization time
    depends mostly on the number of tensors.
    """

    def get_saved_buffers(self) -> list[th.Tensor]:
        """Return the buffers that the state dict contains."""
        return list(self.buffers())

    def _apply(self, fn: Any, recurse: bool = True) -> HostModule:
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if buffers := self.get_saved_buffers():
            values = np.concatenate([buffer.numpy() for buffer in buffers], axis=None, dtype=np.float64)
            destination[f"{prefix}values"] = th.from_numpy(values)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, buffers = f"{prefix}values", self.get_saved_buffers()
        sizes = [buffer.numel() for buffer in buffers]
        unexpected_keys += [name for name in state_dict if name.startswith(prefix) and not (buffers and name == key)]
        if not buffers:
            return
        if key not in state_dict:
            missing_keys.append(key)
        elif state_dict[key].shape != (sum(sizes),):
            error_msgs.append(f"size mismatch for {key}: got {state_dict[key].numel()} numbers, expected {sum(sizes)}")
        else:
            values, start = state_dict[key].numpy(force=True), 0
            for buffer, size in zip(buffers, sizes, strict=True):
                buffer_values, start = values[start : start + size].reshape(buffer.shape), start + size
                # Averaging state dicts can leave an integer slightly too low, which a cast would truncate.
                buffer.numpy()[...] = buffer_values if buffer.is_floating_point() else buffer_values.round()


class FeatureMap(HostModule):
    """A fixed map from a batch of observations to a batch of ``size`` features. Its constants are its buffers."""

    size: int
    #: Whether the output is the indices of the active features, instead of the feature values.
    sparse: ClassVar[bool] = False
    #: The number of active features per observation, if the map is sparse.
    active_count: int
    #: Whether the input is the raw flat observation, instead of the one-hot encoded and normalised one.
    reads_raw: ClassVar[bool] = False

    def register_constants(self, **constants: np.ndarray) -> None:
        """Register ``constants`` as buffers, which ``compute_features`` receives in this order."""
        for name, value in constants.items():
            array = np.array(value, dtype=np.float32 if value.dtype.kind == "f" else value.dtype, order="C")
            self.register_buffer(name, th.from_numpy(array))

    #: ``compute_features(xp, *constants, x)``, where ``xp`` is the module numpy or torch.
    compute_features: Callable[..., Array]
    #: The compiled implementation for one observation. Its fields are the constants.
    kernel_class: ClassVar[type[Record]]

    def forward(self, x: th.Tensor) -> th.Tensor:
        return self.compute_features(
            th, *(buffer.to(x.dtype) if buffer.is_floating_point() else buffer for buffer in self.buffers()), x
        )

    def create_kernel(self, dtype: np.dtype) -> Record:
        """Create the compiled feature map, which shares the memory of the buffers."""
        return self.kernel_class(dtype, **{name: np.atleast_1d(value.numpy()) for name, value in self.named_buffers()})
