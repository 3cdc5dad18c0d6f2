"""The compiled implementation of ``predict``."""

from typing import Any

import numpy as np

from sb3_pg.approximators import Tape
from sb3_pg.distributions.action_scaling import unscale_actions
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.features.encoding import Encoding, all_finite
from sb3_pg.jit import BoolMatrix, Matrix, Record, Table, kernel


class Predictor(Record):
    """Maps flat observations of shape (``rows``, input size) to actions in the environment's units."""

    obs: Table
    encoding: Encoding
    x: Matrix
    tape: Tape
    masks: BoolMatrix
    distribution: Distribution
    generator: RandomGenerator
    actions: Table
    scaling_constants: Table
    rounds_actions: bool

    def __init__(self, tape: Tape, encoding: Encoding, distribution: Distribution, codec: Any, rows: int):
        dtype = encoding.dtype
        super().__init__(
            dtype,
            obs=np.empty((rows, encoding.input_size)),
            encoding=encoding,
            x=np.empty((rows, encoding.size), dtype),
            tape=tape,
            masks=np.empty((rows, codec.mask_size), bool),
            distribution=distribution,
            generator=RandomGenerator(dtype, rng=np.random.default_rng(0)),
            actions=np.empty((rows, codec.width)),
            scaling_constants=codec.constants,
            rounds_actions=codec.rounds,
        )
        self.rows, self.codec = rows, codec
        self._read_actions = codec.create_batch_reader(self.actions)

    @kernel
    def compute_actions(self, is_stochastic: bool, uses_masks: bool) -> None:
        """Write the actions for ``obs`` to ``actions``: samples if ``is_stochastic``, otherwise modes."""
        if not all_finite(self.obs):
            raise ValueError("The observation is not finite: expected no NaN or infinity")
        self.encoding.encode(self.obs, self.x)
        if not all_finite(self.x):
            raise ValueError("The observation is not finite after the cast to the dtype of the policy's weights")
        y = self.tape.run(self.x)
        if uses_masks:
            self.distribution.apply_mask(y, self.masks)
        if is_stochastic:
            self.distribution.sample(y, self.generator, self.actions)
        else:
            self.distribution.mode(y, self.actions)
        unscale_actions(self.actions, self.scaling_constants, self.rounds_actions, self.actions)

    def predict(self, flat_obs: np.ndarray, is_stochastic: bool, masks: Any) -> np.ndarray:
        """Return the actions for ``flat_obs``, as a batch of ``rows`` actions of the environment."""
        self.obs[...] = flat_obs
        if masks is not None:
            self._set_masks(np.asarray(masks, dtype=bool))
        self.compute_actions(is_stochastic, masks is not None)
        return self._read_actions()

    def _set_masks(self, masks: np.ndarray) -> None:
        """Validate ``masks``, which holds one mask for each observation or one for all, and store it."""
        mask_size = self.codec.mask_size
        if not mask_size:
            raise ValueError(f"action_masks requires a discrete action space, got {self.codec.space}")
        if masks.size not in (self.masks.size, mask_size):
            raise ValueError(f"Expected action_masks with {mask_size} entries per observation, got shape {masks.shape}")
        self.masks[...] = masks.reshape(-1, mask_size)
