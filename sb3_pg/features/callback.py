"""The kernel that calls a user's feature function in Python."""

from sb3_pg.features.encoding import FeatureKernel
from sb3_pg.jit import Callback, Vector, copy, kernel


class CallbackKernel(FeatureKernel):
    """Passes each observation to a Python function, through the ``observation`` and ``result`` buffers."""

    observation: Vector
    result: Vector
    compute: Callback

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        copy(x, self.observation)
        self.compute()
        copy(self.result, features)
