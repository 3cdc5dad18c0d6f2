"""Fixed feature maps for linear policies and critics."""

from sb3_pg.policies.features.base import FeatureMap, HostModule
from sb3_pg.policies.features.binary import OneHot, Tiles
from sb3_pg.policies.features.custom import UserFeatures
from sb3_pg.policies.features.smooth import Fourier, Polynomial, RadialBasis, RandomFourier

__all__ = [
    "FeatureMap",
    "Fourier",
    "HostModule",
    "OneHot",
    "Polynomial",
    "RadialBasis",
    "RandomFourier",
    "Tiles",
    "UserFeatures",
]
