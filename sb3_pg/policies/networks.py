"""The torch modules of actors and critics."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

from sb3_pg.limits import check_bytes
from sb3_pg.policies.approximators.layers import SparseLinear
from sb3_pg.policies.observations import ObservationCodec, ObservationComponent

#: The minimum height and width of an input to NatureCNN, in pixels.
MIN_IMAGE_SIZE = 36


def create_dense_layers(
    widths: list[int], activation: type[nn.Module], layer_norm: bool, bias: bool, output_gain: float | None
) -> list[nn.Module]:
    """Create the layers of an MLP with ``widths[0]`` inputs and ``widths[-1]`` outputs.

    :param output_gain: The gain of the last layer's orthogonal initialization, where 0 initializes it to zero. With
        None, every layer keeps torch's default initialization.
    """
    layers: list[nn.Module] = []
    for i in range(1, len(widths)):
        check_bytes(4 * widths[i - 1] * widths[i], f"A layer of {widths[i - 1]:,} × {widths[i]:,}", "Reduce net_arch.")
        is_output_layer = i == len(widths) - 1
        linear = nn.Linear(widths[i - 1], widths[i], bias=bias)
        if output_gain is not None:
            _initialize_orthogonally(linear, output_gain if is_output_layer else 1, layer_norm and not is_output_layer)
        layers.append(linear)
        if not is_output_layer:
            layers += [nn.LayerNorm(widths[i], elementwise_affine=False)] if layer_norm else []
            layers.append(activation())
    return layers


def _initialize_orthogonally(linear: nn.Linear, gain: float, precedes_layer_norm: bool) -> None:
    if gain:
        nn.init.orthogonal_(linear.weight, gain=gain)  # type: ignore[arg-type]
    else:
        nn.init.zeros_(linear.weight)
    if linear.bias is None:
        return
    # A layer norm after a layer with no bias would erase the input's magnitude. A bias larger than the weights would
    # make all states' activations, and so their updates, similar.
    if precedes_layer_norm:
        linear.bias.data *= min(1.0, math.sqrt(linear.in_features / linear.out_features))
    else:
        nn.init.zeros_(linear.bias)


def load_initial_weights(layer: Any, initial_weights: Any, output_count: int) -> None:
    """Copy ``initial_weights``, of shape (output_count, features), into the first outputs of the linear ``layer``."""
    weight = (layer.weight.data.T if isinstance(layer, SparseLinear) else layer.weight.data)[:output_count]
    values = np.asarray(initial_weights, dtype=np.float64)
    if values.squeeze().shape != weight.squeeze().shape or not np.isfinite(values).all():
        raise ValueError(f"initial_weights must be finite, of shape {tuple(weight.shape)}, not {values.shape}")
    weight.copy_(th.tensor(values).reshape(weight.shape))


def _needs_transpose(component: ObservationComponent) -> bool:
    """Return whether ``component`` is a channels-last image in a Tuple, which SB3 does not transpose."""
    space: Any = component.space
    return isinstance(component.key, int) and is_image_space(space) and not is_image_space_channels_first(space)


def get_extractor_space(observations: ObservationCodec) -> spaces.Space:
    """Return the space to pass to a features extractor. A Tuple becomes a Dict, since SB3 supports no Tuple."""
    subspaces = {
        str(component.key): component.space
        if component.sizes is None or len(component.shape) < 2
        else spaces.MultiDiscrete(component.sizes)
        for component in observations.components
    }
    for component in filter(_needs_transpose, observations.components):
        subspaces[str(component.key)] = spaces.Box(0, 255, (component.shape[2], *component.shape[:2]), np.uint8)
    return subspaces["None"] if observations.components[0].key is None else spaces.Dict(list(subspaces.items()))


def make_extractor(
    extractor_class: Any, observations: ObservationCodec, kwargs: dict[str, Any]
) -> BaseFeaturesExtractor:
    """Instantiate ``extractor_class``. Raise ``ValueError`` if an image is too small for SB3's NatureCNN."""
    space = get_extractor_space(observations)
    if extractor_class in (NatureCNN, CombinedExtractor):
        subspaces: Any = space.values() if isinstance(space, spaces.Dict) else [space]
        wrapper_advice = " with gymnasium.wrappers.FlattenObservation" if isinstance(space, spaces.Dict) else ""
        for subspace in subspaces:
            is_image = is_image_space(subspace, normalized_image=kwargs.get("normalized_image", False))
            if is_image and min(subspace.shape[1:]) < MIN_IMAGE_SIZE:
                raise ValueError(
                    f"An image of {subspace.shape[1]}×{subspace.shape[2]} is too small for SB3's NatureCNN, "
                    f"which needs {MIN_IMAGE_SIZE}×{MIN_IMAGE_SIZE}. Use MlpPolicy{wrapper_advice} to read the pixels "
                    "as a vector, or pass a smaller CNN as features_extractor_class in policy_kwargs."
                )
    return extractor_class(space, **kwargs)


class ExtractorLayer(nn.Module):
    """Reshapes expanded rows to the input of an SB3 features extractor. Extra columns are appended to its output."""

    def __init__(self, extractor: BaseFeaturesExtractor, observations: ObservationCodec, widths: list[int]):
        super().__init__()
        self.extractor = extractor
        self.transposed_keys = [
            str(component.key) for component in observations.components if _needs_transpose(component)
        ]
        self.layout = [
            (
                None if component.key is None else str(component.key),
                width,
                component.shape if component.sizes is None else (width,),
            )
            for component, width in zip(observations.components, widths, strict=True)
        ]

    def forward(self, x: th.Tensor) -> th.Tensor:
        obs, start = {}, 0
        for key, width, shape in self.layout:
            obs[key] = x[:, start : start + width].reshape(-1, *(shape or (1,)))
            start += width
        for key in self.transposed_keys:
            obs[key] = obs[key].permute(0, 3, 1, 2)
        features = self.extractor(obs.get(None, obs))
        return features if start == x.shape[1] else th.cat([features, x[:, start:]], dim=1)


def find_extractor_layer(network: nn.Module) -> ExtractorLayer | None:
    """Return the layer that contains the features extractor of ``network``, or None."""
    return next((module for module in network.modules() if isinstance(module, ExtractorLayer)), None)
