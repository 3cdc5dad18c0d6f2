"""Kernels of the dense feature maps."""

import math

import numpy as np

from sb3_pg.features.encoding import FeatureKernel
from sb3_pg.jit import Float32Matrix, Float32Vector, IndexMatrix, Vector, kernel
from sb3_pg.jit.series import exp, sin


class FourierKernel(FeatureKernel):
    """Computes cos((x − low) · frequencies), with x clipped to [low, high]."""

    low: Float32Vector
    high: Float32Vector
    frequencies: Float32Matrix
    checks_bounds = False

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        low, high, frequencies = self.low, self.high, self.frequencies
        self.check_shapes(frequencies.shape == (len(x), len(features)) and len(low) == len(high) == len(x))
        features[:] = 0
        for j in range(len(x)):
            offset = min(max(x[j], low[j]), high[j]) - low[j]
            for k in range(len(features)):
                features[k] += offset * frequencies[j, k]
        for k in range(len(features)):
            features[k] = sin(features[k] + math.pi / 2, x.dtype.type)


class RadialBasisKernel(FeatureKernel):
    """Computes exp(−‖gain × (x − low) − center‖² / 2) for each centre, with x clipped to [low, high]."""

    low: Float32Vector
    high: Float32Vector
    gain: Float32Vector
    centers: Float32Matrix
    checks_bounds = False

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        low, high, gain, centers = self.low, self.high, self.gain, self.centers
        self.check_shapes(centers.shape == (len(x), len(features)) and len(low) == len(high) == len(gain) == len(x))
        features[:] = 0
        for j in range(len(x)):
            position = (min(max(x[j], low[j]), high[j]) - low[j]) * gain[j]
            for k in range(len(features)):
                features[k] += (position - centers[j, k]) * (position - centers[j, k])
        for k in range(len(features)):
            features[k] = exp(-0.5 * min(features[k], 60.0))


class RandomFourierKernel(FeatureKernel):
    """Computes sin(x · projection + phase)."""

    projection: Float32Matrix
    phase: Float32Vector
    checks_bounds = False

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        projection, phase = self.projection, self.phase
        self.check_shapes(projection.shape == (len(x), len(features)) and len(phase) == len(features))
        for k in range(len(features)):
            features[k] = phase[k]
        for j in range(len(x)):
            value = x[j]
            for k in range(len(features)):
                features[k] += value * projection[j, k]
        for k in range(len(features)):
            features[k] = sin(np.float64(features[k]), x.dtype.type)


class PolynomialKernel(FeatureKernel):
    """Computes monomials. Each column of ``factors`` lists one monomial's 1-based coordinates, padded with 0."""

    factors: IndexMatrix

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        features[:] = 1
        for coordinates in self.factors:
            for k in range(len(features)):
                if coordinates[k]:
                    features[k] *= x[coordinates[k] - 1]
