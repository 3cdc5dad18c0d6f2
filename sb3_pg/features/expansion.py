"""The kernel of SB3's preprocessing: one-hot coding and pixel scaling."""

from sb3_pg.features.encoding import Preprocessor
from sb3_pg.jit import Float32Vector, Floats, Indices, kernel


class ExpansionKernel(Preprocessor):
    """Reads column ``source[k]`` for output k, and compares it with ``match[k]`` or, if negative, scales it."""

    source: Indices
    match: Indices
    gain: Float32Vector

    @kernel
    def apply(self, x: Floats, features: Floats) -> None:
        for k in range(len(features)):
            value = x[self.source[k]] if len(self.source) else x[k]
            features[k] = value == self.match[k] if len(self.match) and self.match[k] >= 0 else value * self.gain[k]
