"""Feature maps that call a user-defined function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_pg.features.callback import CallbackKernel
from sb3_pg.features.encoding import FeatureKernel, all_finite
from sb3_pg.policies.features.base import FeatureMap


class UserFeatures(FeatureMap):
    """Calls a user-defined function on each unflattened observation, and optionally on each action.

    :param function: ``x(observation)``, or ``x(observation, action)`` if there are ``actions``.
    :param unflatten: Converts one flat observation to the structure of the observation space.
    :param example: A flat observation, from which the number of features is determined.
    """

    reads_raw = True

    def __init__(
        self,
        function: Callable[..., Any],
        unflatten: Callable[[np.ndarray], Any],
        example: np.ndarray,
        actions: list[int] | None = None,
    ):
        super().__init__()
        self.action_args = [()] if actions is None else [(action,) for action in actions]
        self._callables = (
            function,
            unflatten,
        )  # The tuple prevents a torch module from being registered as a submodule.
        self.width = np.size(function(unflatten(example), *self.action_args[0]))
        if not self.width:
            raise ValueError("The features function returned no features")
        self.input_count, self.size = len(example), self.width * len(self.action_args)

    def _write_features(self, row: np.ndarray, result: np.ndarray) -> None:
        """Write the features of the flat observation ``row`` to ``result``, of shape (len(action_args), width)."""
        function, unflatten = self._callables
        observation = unflatten(row)
        for j, args in enumerate(self.action_args):
            features = np.asarray(function(observation, *args)).ravel()
            if len(features) != self.width:
                raise ValueError(f"The features function returned {len(features)} features, but {self.width} before")
            result[j] = features
        if not all_finite(result):
            raise ValueError("The features function returned a number that is not finite")

    def forward(self, x: th.Tensor) -> th.Tensor:
        flat = x.detach().numpy()
        result = np.empty((len(flat), len(self.action_args), self.width), flat.dtype)
        for row, features in zip(flat, result, strict=True):
            self._write_features(row, features)
        return th.from_numpy(result.reshape(len(flat), -1))

    def create_kernel(self, dtype: np.dtype) -> FeatureKernel:
        observation, result = np.empty(self.input_count, dtype), np.empty((len(self.action_args), self.width), dtype)
        compute = partial(self._write_features, observation, result)
        return CallbackKernel(dtype, observation=observation, result=result.reshape(-1), compute=compute)
