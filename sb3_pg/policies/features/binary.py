"""Sparse feature maps, which return the indices of the active features."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_pg.checks import whole
from sb3_pg.features.sparse import OneHotKernel, TilesKernel
from sb3_pg.limits import MAX_TABLE_ROWS, check_count
from sb3_pg.policies.features.base import Array, FeatureMap


class Tiles(FeatureMap):
    """Tile coding with asymmetric offsets (Sutton & Barto, 9.5.4). Above ``max_size`` tiles, they are hashed."""

    sparse = reads_raw = True
    kernel_class = TilesKernel

    def __init__(self, low: np.ndarray, high: np.ndarray, n_tilings: int = 8, n_tiles: int = 6, max_size: int = 65521):
        super().__init__()
        n_tilings, n_tiles = whole(1)("n_tilings", n_tilings), whole(1)("n_tiles", n_tiles)
        max_size = whole(1)("max_size", max_size)
        check_count(n_tilings, 4096, "tilings", "Reduce n_tilings.")
        check_count(max(max_size, n_tiles), MAX_TABLE_ROWS, "tiles", "Use a smaller max_size or n_tiles.")
        tiles_per_tiling = (n_tiles + 1) ** len(low)  # A shifted tiling needs one more tile to cover the range.
        self.size, self.active_count = min(n_tilings * tiles_per_tiling, max_size), n_tilings
        if n_tilings * tiles_per_tiling <= max_size:
            strides, first = (n_tiles + 1) ** np.arange(len(low)), tiles_per_tiling * np.arange(n_tilings)
        else:
            strides, first = (th.randint(max_size, (count,)).numpy() for count in (len(low), n_tilings))
        offsets = np.outer(np.arange(n_tilings), 2 * np.arange(len(low)) + 1) % n_tilings / n_tilings
        gain = n_tiles / (high - low)
        self.register_constants(
            low=low, high=high, gain=gain, offsets=offsets, strides=strides, first=first, n=np.array(self.size)
        )

    @staticmethod
    def compute_features(
        xp: Any, low: Array, high: Array, gain: Array, offsets: Array, strides: Array, first: Array, n: Array, x: Array
    ) -> Array:
        position = ((xp.minimum(xp.maximum(x, low), high) - low) * gain)[:, None] + offsets
        return (xp.asarray(position, dtype=xp.int64) @ strides + first) % n


class OneHot(FeatureMap):
    """One feature per discrete observation if ``joint`` is True, or otherwise one per value of each component."""

    sparse = reads_raw = True
    is_one_hot = True
    kernel_class = OneHotKernel

    def __init__(self, sizes: list[int], joint: bool):
        super().__init__()
        self.size = math.prod(sizes) if joint else sum(sizes)
        self.active_count = 1 if joint else len(sizes)
        check_count(self.size, MAX_TABLE_ROWS, "one-hot features", "Use features='raw' or 'tiles'.")
        if joint:
            self.register_constants(strides=np.cumprod([1, *sizes[:0:-1]])[::-1, None], first=np.zeros(1, np.int64))
        else:
            self.register_constants(strides=np.zeros((0, 1), np.int64), first=np.cumsum([0, *sizes[:-1]]))

    @staticmethod
    def compute_features(xp: Any, strides: Array, first: Array, x: Array) -> Array:
        values = xp.asarray(x, dtype=xp.int64)
        return (values @ strides if len(strides) else values) + first
