"""The ``policy.actor`` module, which maps raw observations to actions as SB3's export recipes expect."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_pg.policies.actions import ActionCodec
from sb3_pg.policies.encoders import Encoder
from sb3_pg.policies.features import UserFeatures
from sb3_pg.policies.networks import find_extractor_layer, get_extractor_space
from sb3_pg.policies.observations import ObservationCodec

FIXED_EXTRACTOR_MESSAGE = (
    "The features extractor cannot be replaced. Pass features_extractor_class in policy_kwargs, "
    "and set its weights with features_extractor.load_state_dict."
)


@dataclass
class ObservationReader:
    """Converts a batch of raw observation tensors to the input of one network."""

    observations: ObservationCodec
    encoder: Encoder

    def encode_observations(self, network: nn.Module, obs: PyTorchObs) -> th.Tensor:
        """Flatten and encode ``obs``, and return it with the dtype and device of ``network``."""
        if isinstance(self.encoder.features, UserFeatures) and (th.jit.is_tracing() or th.compiler.is_exporting()):
            # Tracing would record the features of the example input as constants.
            raise ValueError("The policy's features are a Python function, which cannot be traced. Use built-in ones.")
        weight = next(network.parameters())
        flat_obs = self.observations.flatten_tensors(obs, self.encoder.get_input_dtype(self.observations, weight.dtype))
        return self.encoder(flat_obs, weight.dtype).to(weight.device)

    def extract_features(self, network: nn.Module, obs: PyTorchObs) -> th.Tensor:
        """Return the output of the features extractor of ``network``, or the encoded ``obs`` if it has none."""
        x, extractor_layer = self.encode_observations(network, obs), find_extractor_layer(network)
        return x if extractor_layer is None else extractor_layer(x)

    def get_extractor(self, network: nn.Module) -> nn.Module:
        """Return the features extractor of ``network``, or SB3's ``FlattenExtractor`` if it has none."""
        extractor_layer = find_extractor_layer(network)
        return self._default_extractor if extractor_layer is None else extractor_layer.extractor

    @cached_property
    def _default_extractor(self) -> nn.Module:
        return FlattenExtractor(get_extractor_space(self.observations))


class Actor(nn.Module):
    """A wrapper that gives the actor's network the call signature of DDPG's or SAC's actor.

    It shares the layers, weights, hooks and attributes of ``network``, under the same names.
    """

    __slots__ = ("_actions", "_deterministic", "_network", "_reader")
    _network: Any
    _reader: ObservationReader
    _actions: ActionCodec
    _deterministic: bool

    def __init__(self, network: nn.Module, reader: ObservationReader, actions: ActionCodec, deterministic: bool):
        # A module's state is its __dict__, so sharing that keeps the wrapper and the network consistent.
        object.__setattr__(self, "__dict__", vars(network))
        object.__setattr__(self, "_network", network)
        self._reader, self._actions, self._deterministic = reader, actions, deterministic

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Any:
        """Compute the actions for raw observations. Box actions are clipped, and scaled so that the bounds are ±1."""
        y = self._network(self._reader.encode_observations(self._network, obs))
        return self._actions.compute_actor_actions(y, deterministic or self._deterministic)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call ``forward`` directly, so that hooks run once, around the network, as they do during training."""
        return Actor.forward(self, *args, **kwargs)

    @property
    def features_extractor(self) -> nn.Module:
        return self._reader.get_extractor(self._network)

    def extract_features(self, obs: PyTorchObs, features_extractor: nn.Module | None = None) -> th.Tensor:
        """Return the output of the features extractor, or the encoded ``obs`` if there is none."""
        if features_extractor not in (None, self.features_extractor):
            raise ValueError(
                f"features_extractor must be None or this actor's, not another {type(features_extractor).__name__}"
            )
        return self._reader.extract_features(self._network, obs)

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "features_extractor":
            raise ValueError(FIXED_EXTRACTOR_MESSAGE)
        super().__setattr__(name, value)

    def __getitem__(self, index: int | slice) -> Any:
        return self._network[index]

    def __setitem__(self, index: int, layer: nn.Module) -> None:
        self._network[index] = layer

    def __delitem__(self, index: int | slice) -> None:
        del self._network[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._network)

    def __len__(self) -> int:
        return len(self._network)

    def __bool__(self) -> bool:
        return True  # The network may have no length.

    def __reduce__(self) -> tuple[Any, ...]:
        return Actor, (self._network, self._reader, self._actions, self._deterministic)


def unwrap_actor(module: nn.Module) -> nn.Module:
    """Replace each ``Actor`` in ``module`` with its network, so that observations are not encoded twice."""
    if isinstance(module, Actor):
        return module._network
    for name, child in list(module.named_children()):
        if (network := unwrap_actor(child)) is not child:
            module.add_module(name, network)
    return module
