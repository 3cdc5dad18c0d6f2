"""Kernels of the sparse feature maps. They write the indices of the features that are 1."""

import numpy as np

from sb3_pg.features.encoding import FeatureKernel
from sb3_pg.jit import Float32Matrix, Float32Vector, IndexMatrix, Indices, Vector, kernel


class TilesKernel(FeatureKernel):
    """Computes the index of the active tile in each tiling, modulo the table size ``n``."""

    low: Float32Vector
    high: Float32Vector
    gain: Float32Vector
    offsets: Float32Matrix
    strides: Indices
    first: Indices
    n: Indices
    rounds_exactly = True  # A point on the edge of a tile must fall on the same side as in an export.

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        for k in range(len(features)):
            tile = self.first[k]
            for j in range(len(x)):
                position = (min(max(x[j], self.low[j]), self.high[j]) - self.low[j]) * self.gain[j]
                tile += np.int64(position + self.offsets[k, j]) * self.strides[j]
            features[k] = tile if tile < self.n[0] else tile % self.n[0]


class OneHotKernel(FeatureKernel):
    """Computes the one-hot index of each discrete column or, if ``strides`` is not empty, of their combination."""

    strides: IndexMatrix
    first: Indices

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        for k in range(len(features)):
            index = self.first[k] + (0 if len(self.strides) else np.int64(x[k]))
            for j in range(len(self.strides)):
                index += np.int64(x[j]) * self.strides[j, k]
            features[k] = index
