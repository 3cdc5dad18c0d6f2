"""Converts actions from the policy's units to the environment's."""

import numpy as np

from sb3_pg.jit import function


@function
def unscale_actions(
    actions: np.ndarray, scaling_constants: np.ndarray, rounds_actions: bool, result: np.ndarray
) -> None:
    """Convert ``actions``, of shape (n, action size), to the environment's units, and write them to ``result``.

    :param scaling_constants: Shape (4, action size). The rows are offset, gain, low and high.
    :param rounds_actions: Whether to round to the nearest integer.
    """
    for i in range(len(actions)):
        for j in range(actions.shape[1]):
            value = min(
                max(scaling_constants[0, j] + scaling_constants[1, j] * actions[i, j], scaling_constants[2, j]),
                scaling_constants[3, j],
            )
            result[i, j] = np.rint(value) if rounds_actions else value
