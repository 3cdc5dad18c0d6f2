"""Encoders, which convert flat observations to network inputs. They have no trainable weights."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg import checks
from sb3_pg.estimators.observation_statistics import OBSERVATION_CLIP, ObservationStatistics, Standardization
from sb3_pg.features.encoding import Encoding, FeatureKernel, Preprocessor
from sb3_pg.features.expansion import ExpansionKernel
from sb3_pg.limits import MAX_FEATURES, UNBOUNDED, check_count
from sb3_pg.policies import features
from sb3_pg.policies.features import FeatureMap
from sb3_pg.policies.features.base import Array
from sb3_pg.policies.normalizer import Normalizer
from sb3_pg.policies.observations import ObservationCodec
from sb3_pg.settings.policy_arguments import FeatureSpec, get_feature_kind

_FEATURE_MAP_CLASSES: dict[str, type[FeatureMap]] = {
    "tiles": features.Tiles,
    "fourier": features.Fourier,
    "rbf": features.RadialBasis,
    "rff": features.RandomFourier,
    "polynomial": features.Polynomial,
}


class Expansion(FeatureMap):
    """SB3's preprocessing for flat observations: one-hot encodes discrete columns, and divides pixels by 255."""

    kernel_class = ExpansionKernel

    def __init__(self, observations: ObservationCodec, normalize_images: bool):
        super().__init__()
        #: The width of each observation component after expansion.
        self.widths = [int(component.input_counts.sum()) for component in observations.components]
        self.size = sum(self.widths)
        advice = "Use LinearPolicy, whose one-hot features are sparse."
        check_count(self.size - observations.width, MAX_FEATURES, "one-hot inputs of a network", advice)
        source, match, gain, continuous = [], [], [], []
        for component, width in zip(observations.components, self.widths, strict=True):
            is_image = is_image_space(component.space)
            source.append(np.repeat(np.arange(component.columns.start, component.columns.stop), component.input_counts))
            match.append(
                np.full(width, -1)
                if component.sizes is None
                else np.concatenate([np.arange(n) for n in component.sizes])
            )
            gain.append(np.full(width, 1 / 255 if is_image and normalize_images else 1.0))
            continuous.append(np.full(width, isinstance(component.space, spaces.Box) and not is_image))
        #: True for each expanded column that the running statistics may standardise.
        self.continuous_mask = np.concatenate(continuous)
        gains = np.concatenate(gain)
        has_one_hot = any(component.sizes is not None for component in observations.components)
        self.is_identity = not has_one_hot and bool((gains == 1).all())
        if not self.is_identity:
            selection = slice(None if has_one_hot else 0)
            self.register_constants(
                source=np.concatenate(source)[selection], match=np.concatenate(match)[selection], gain=gains
            )

    def get_saved_buffers(self) -> list[th.Tensor]:
        return []  # The constants are derived from the observation space.

    @staticmethod
    def compute_features(xp: Any, source: Array, match: Array, gain: Array, x: Array) -> Array:
        if len(source):
            x = x[:, source]
            x = xp.where(match < 0, x, x == match)
        return x * gain


def make_feature_map(
    name: str, spec: FeatureSpec, observations: ObservationCodec, is_linear: bool
) -> FeatureMap | None:
    """Create the feature map that ``spec`` describes, or return None for the raw observation.

    :param name: The name of the argument, for error messages.
    :param is_linear: Whether the features are the input of a linear map, which may be sparse.
    """
    if callable(spec):
        return features.UserFeatures(spec, observations.unflatten, observations.create_example())
    options = dict(spec) if isinstance(spec, dict) else {"kind": spec}
    label = f"{name}['kind']" if isinstance(spec, dict) else name
    kind = checks.choice("raw", "onehot", *_FEATURE_MAP_CLASSES)(label, options.pop("kind", None))
    option_names = (
        []
        if kind not in _FEATURE_MAP_CLASSES
        else [
            parameter
            for parameter in inspect.signature(_FEATURE_MAP_CLASSES[kind]).parameters
            if parameter != "input_count"
        ]
    )
    checks.reject_unknown_names(options, ["kind", *option_names], f"{name}={kind!r}", {})
    low, high = observations.get_bounds()
    if kind == "onehot" and not observations.is_discrete:
        raise ValueError(f"{name}='onehot' needs discrete observations; use 'tiles' for {observations.space}")
    if kind in ("onehot", "tiles") and not is_linear:
        raise ValueError(
            f"{name}={kind!r} is sparse and cannot be the input of hidden layers; use LinearPolicy or 'raw'"
        )
    if kind in ("raw", "onehot"):
        is_categorical = all(component.sizes is not None for component in observations.components)
        if kind == "onehot" or (is_linear and is_categorical):
            return features.OneHot([int(maximum) + 1 for maximum in high], joint=kind == "onehot")
        return None
    if not _FEATURE_MAP_CLASSES[kind].reads_raw:
        input_count = sum(int(component.input_counts.sum()) for component in observations.components)
        return _FEATURE_MAP_CLASSES[kind](input_count, **options)
    start = np.concatenate(
        [
            np.zeros(component.width) if component.start is None else component.start
            for component in observations.components
        ]
    )
    low, high = (
        _parse_bound(name, key, options.pop(key, space_bound + start), len(space_bound)) - start
        for key, space_bound in (("low", low), ("high", high))
    )
    unbounded_columns = np.flatnonzero(~((low > -UNBOUNDED) & (high < UNBOUNDED)))
    if len(unbounded_columns):
        raise ValueError(
            f"{name}={kind!r} needs a finite range, which dimensions {unbounded_columns.tolist()} "
            "of the observation lack. "
            f"Pass {name}=dict(kind={kind!r}, low=[...], high=[...]) with {len(low)} numbers each, or use 'rff'."
        )
    if (low > high).any():
        raise ValueError(f"{name}: low must not be above high, got low={low + start} and high={high + start}")
    return _FEATURE_MAP_CLASSES[kind](low, np.where(high > low, high, low + 1), **options)


def uses_space_bounds(spec: Any) -> bool:
    """Return whether the feature map of a valid ``spec`` takes its range from the observation space's bounds."""
    kind = get_feature_kind(spec)
    has_range = isinstance(kind, str) and kind in _FEATURE_MAP_CLASSES and _FEATURE_MAP_CLASSES[kind].reads_raw
    return has_range and not (isinstance(spec, dict) and "low" in spec and "high" in spec)


def _parse_bound(name: str, key: str, value: Any, width: int) -> np.ndarray:
    """Convert the ``low`` or ``high`` option ``value`` to a float64 array of shape (width,)."""
    try:
        return np.broadcast_to(np.asarray(value, dtype=np.float64).ravel(), width)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}[{key!r}] must be one number or {width} numbers, not {value!r}") from error


@dataclass
class Encoder:
    """Applies expansion, standardisation and a feature map, in that order. Each stage is optional."""

    expansion: Expansion | None
    normalizer: Normalizer | None
    clip: float
    features: FeatureMap | None
    size: int

    @classmethod
    def from_feature_map(
        cls, feature_map: FeatureMap | None, expansion: Expansion | None, normalizer: Normalizer, clip: bool
    ) -> Encoder:
        """Create the encoder whose last stage is ``feature_map``. ``clip`` enables clipping after standardisation."""
        if feature_map is not None and feature_map.reads_raw:
            return cls(None, None, math.inf, feature_map, feature_map.size)
        assert expansion is not None
        return cls(
            None if expansion.is_identity else expansion,
            normalizer if normalizer.enabled else None,
            OBSERVATION_CLIP if clip else math.inf,
            feature_map,
            expansion.size if feature_map is None else feature_map.size,
        )

    @property
    def active_count(self) -> int:
        """The number of active features per observation, which divides the default learning rates."""
        return self.features.active_count if self.features is not None and self.features.sparse else self.size

    def get_input_dtype(self, observations: ObservationCodec, dtype: th.dtype) -> th.dtype:
        """Return the dtype in which to flatten observations, given the ``dtype`` of the weights."""
        return th.float64 if self.normalizer is not None and observations.needs_float64 else dtype

    def __call__(self, x: th.Tensor, dtype: th.dtype | None = None) -> th.Tensor:
        """Encode flat observations. They are cast to ``dtype``, by default their own, after standardisation."""
        dtype = dtype or x.dtype
        x = x if self.expansion is None else self.expansion(x)
        x = (x if self.normalizer is None else self.normalizer(x, self.clip)).to(dtype)
        return x if self.features is None else self.features(x)

    def create_kernel(
        self, input_count: int, dtype: np.dtype, statistics: ObservationStatistics, clips_outliers: bool
    ) -> Encoding:
        """Create the compiled encoder of flat observations with ``input_count`` columns.

        :param statistics: The compiled view of ``self.normalizer``.
        :param clips_outliers: Whether outliers are clipped even for a linear map, as they are during training.
        """
        expanded_width = input_count if self.expansion is None else self.expansion.size
        return Encoding(
            dtype,
            input_size=input_count,
            size=self.active_count,
            expands=self.expansion is not None,
            expansion=Preprocessor(dtype) if self.expansion is None else self.expansion.create_kernel(dtype),
            expanded=np.empty(expanded_width),
            standardizes=self.normalizer is not None,
            standardization=Standardization(
                dtype, statistics=statistics, clip=self.clip, clips_outliers=clips_outliers
            ),
            standardized=np.empty(expanded_width),
            has_features=self.features is not None,
            feature_input=np.empty(expanded_width, dtype),
            features=FeatureKernel(dtype) if self.features is None else self.features.create_kernel(dtype),
        )
