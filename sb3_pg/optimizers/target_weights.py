"""The weights of a target network."""

import numpy as np

from sb3_pg.approximators import Approximator
from sb3_pg.jit import Record, Vector, copy, kernel


class TargetWeights(Record):
    """The weights of a target network: a Polyak average of an approximator's weights."""

    online: Vector
    weights: Vector
    #: Target minus online weights. The two therefore start equal, and assigning the online weights shifts both.
    weight_offset: Vector
    persistent_fields = ("weight_offset",)
    checks_bounds = False

    def __init__(self, f: Approximator):
        super().__init__(f.dtype, online=f.flat, weights=f.flat.copy(), weight_offset=np.zeros(f.size, f.dtype))

    @kernel
    def refresh_weights(self) -> None:
        """Set ``weights`` to ``online`` + ``weight_offset``. Call it before the online weights are updated."""
        copy(self.online, self.weights)
        weights, weight_offset = self.weights, self.weight_offset
        for j in range(len(weight_offset)):
            weights[j] += weight_offset[j]

    @kernel
    def apply_polyak_update(self, tau: float) -> None:
        """Apply target ← (1 − τ) target + τ online, by updating ``weight_offset``."""
        online, weights, weight_offset = self.online, self.weights, self.weight_offset
        for j in range(len(weight_offset)):
            weight_offset[j] = weight_offset.dtype.type(1 - tau) * (weights[j] - online[j])
