"""Dense feature maps."""

import math
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
import torch as th

from sb3_pg.checks import positive, whole
from sb3_pg.features.dense import FourierKernel, PolynomialKernel, RadialBasisKernel, RandomFourierKernel
from sb3_pg.limits import MAX_FEATURES, check_bytes, check_count
from sb3_pg.policies.features.base import Array, FeatureMap

_BASIS_SIZE_ADVICE = "Use a smaller basis, or features='rff' or 'tiles', whose size does not grow with the dimension."


def _create_grid(point_count: int, dimension_count: int, kind: str) -> np.ndarray:
    """Return the integer grid coordinates, of shape (point_count ** dimension_count, dimension_count)."""
    check_count(
        point_count**dimension_count,
        MAX_FEATURES,
        f"{kind} features of {dimension_count} dimensions",
        _BASIS_SIZE_ADVICE,
    )
    return np.array(list(product(range(point_count), repeat=dimension_count)), dtype=np.float64)


class Fourier(FeatureMap):
    """cos(π c·u) for every c in {0, …, order}ᵈ, with u the observation mapped to [0, 1]ᵈ (Sutton & Barto, 9.5.2)."""

    reads_raw = True
    kernel_class = FourierKernel

    def __init__(self, low: np.ndarray, high: np.ndarray, order: int = 3):
        super().__init__()
        frequencies = math.pi * _create_grid(whole(1)("order", order) + 1, len(low), "Fourier")
        self.size = len(frequencies)
        self.register_constants(low=low, high=high, frequencies=(frequencies / (high - low)).T)

    @staticmethod
    def compute_features(xp: Any, low: Array, high: Array, frequencies: Array, x: Array) -> Array:
        return xp.cos((xp.minimum(xp.maximum(x, low), high) - low) @ frequencies)


class RadialBasis(FeatureMap):
    """Gaussian radial basis functions on a grid with ``n_centers`` per dimension, and σ = ``width`` × spacing."""

    reads_raw = True
    kernel_class = RadialBasisKernel

    def __init__(self, low: np.ndarray, high: np.ndarray, n_centers: int = 5, width: float = 0.7):
        super().__init__()
        n_centers, width = whole(2)("n_centers", n_centers), positive("width", width)
        centers = _create_grid(n_centers, len(low), "RBF") / width
        self.size = len(centers)
        self.register_constants(low=low, high=high, gain=(n_centers - 1) / (high - low) / width, centers=centers.T)

    @staticmethod
    def compute_features(xp: Any, low: Array, high: Array, gain: Array, centers: Array, x: Array) -> Array:
        distance = ((xp.minimum(xp.maximum(x, low), high) - low) * gain)[:, :, None] - centers
        return xp.exp(-0.5 * (distance * distance).sum(1).clip(None, 60.0))


class RandomFourier(FeatureMap):
    """sin(P x / ν + φ), with P ~ N(0, 1) and φ ~ U[−π, π) (Rajeswaran et al. 2017).

    ν is ``bandwidth`` × √d, since the distance between normalised observations grows as √d.
    """

    kernel_class = RandomFourierKernel

    def __init__(self, input_count: int, n_features: int = 64, bandwidth: float = 1.0):
        super().__init__()
        self.size = whole(1)("n_features", n_features)
        check_count(self.size, MAX_FEATURES, "random Fourier features", "Reduce n_features.")
        check_bytes(4 * input_count * self.size, "The random projection", "Use fewer features.")
        projection = th.randn(input_count, self.size).numpy() / (
            positive("bandwidth", bandwidth) * math.sqrt(input_count)
        )
        self.register_constants(projection=projection, phase=(2 * th.rand(self.size).numpy() - 1) * math.pi)

    @staticmethod
    def compute_features(xp: Any, projection: Array, phase: Array, x: Array) -> Array:
        return xp.sin(x @ projection + phase)


class Polynomial(FeatureMap):
    """All monomials of the input coordinates with a degree of at most ``degree``, including the constant 1."""

    kernel_class = PolynomialKernel

    def __init__(self, input_count: int, degree: int = 2):
        super().__init__()
        degree = whole(1)("degree", degree)
        check_count(degree, 20, "factors in a polynomial", "Use a lower degree.")
        self.size = math.comb(input_count + degree, degree)
        check_count(self.size, MAX_FEATURES, f"polynomial features of {input_count} dimensions", _BASIS_SIZE_ADVICE)
        self.register_constants(factors=np.array(list(combinations_with_replacement(range(input_count + 1), degree))).T)

    @staticmethod
    def compute_features(xp: Any, factors: Array, x: Array) -> Array:
        padded = xp.concatenate([xp.ones_like(x[:, :1]), x], axis=1)
        result = padded[:, factors[0]]
        for i in range(1, len(factors)):
            result = result * padded[:, factors[i]]
        return result
