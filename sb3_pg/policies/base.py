"""Construction of a policy's encoders and networks from its arguments."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_pg import checks
from sb3_pg.generators import GLOBAL_GENERATOR_LOCK
from sb3_pg.limits import UNBOUNDED, check_bytes
from sb3_pg.policies.actions import BoxActions
from sb3_pg.policies.actor import FIXED_EXTRACTOR_MESSAGE, Actor, ObservationReader, unwrap_actor
from sb3_pg.policies.approximators.layers import LogStd, SharedLinear, SparseLinear
from sb3_pg.policies.arguments import (
    create_optimizer,
    reject_sb3_build_methods,
    reject_unsupported_arguments,
    resolve_class,
)
from sb3_pg.policies.encoders import Encoder, Expansion, make_feature_map
from sb3_pg.policies.features import FeatureMap, OneHot, Polynomial, UserFeatures
from sb3_pg.policies.mixed_actions import create_action_codec
from sb3_pg.policies.network_validation import check_network
from sb3_pg.policies.networks import ExtractorLayer, create_dense_layers, load_initial_weights, make_extractor
from sb3_pg.policies.normalizer import Normalizer
from sb3_pg.policies.observations import ObservationCodec
from sb3_pg.settings.policy_arguments import MAX_SHARED_LSTSQ_FEATURES, FeatureSpec, get_feature_kind, parse_net_arch

_EXTRACTOR_ATTRIBUTES = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class PolicyModules(BasePolicy):
    """An ``actor_network`` and a ``critic``, each a torch module that reads the output of its encoder.

    Training updates both, and any ``twin`` or ``slope``. ``actor`` wraps ``actor_network`` for raw observations.

    :param net_arch: Hidden widths: a list for both, or ``dict(pi=..., vf=...)``. An empty list is a linear map.
    :param activation_fn: A torch activation class, or its name, such as ``"ReLU"``.
    :param layer_norm: Whether a layer norm precedes each activation.
    :param ortho_init: Whether a network's layers are initialised orthogonally. If False, they keep torch's defaults.
    :param features: ``"raw"``, ``"onehot"``, ``"tiles"``, ``"fourier"``, ``"rbf"``, ``"rff"``, ``"polynomial"``, a dict
        with that ``kind`` and its options, or a function of one observation.
    :param critic_features: The critic's features, in any form of ``features``, or ``"same"`` for the actor's. A
        linear critic defaults to the actor's, or to ``"rff"`` if those are raw and continuous. A network
        defaults to ``"raw"``.
    :param action_features: A function x(observation, action) for a linear softmax whose actions share their weights.
    :param bias: Whether a linear actor or critic has a bias term. By default it has, unless it is a table with a
        row for each discrete observation.
    :param initial_weights: A linear actor's initial weights, of shape (outputs, features).
    :param std: A Gaussian's σ is ``"fixed"``, ``"learned"`` or a function of the ``"state"``.
    :param log_std_init: The initial log σ, in the policy's action units. For DPG, that of the behaviour policy.
    :param normalize_observations: Whether running statistics standardise continuous observations. By default they do,
        unless ``initial_weights`` or a features extractor expects unnormalized observations.
    :param scale_actions: Whether to map policy actions of ±1 to the bounds of a Box, or use the environment's units.
    :param dtype: ``"float32"`` or ``"float64"``.
    :param optimizer_class: A torch optimizer, or its name, to replace the step rule.
    :param n_critics: The number of Q critics: 1, or 2 for DPG with replay.
    :param role: Flags that select the kinds of actor and critic. The algorithm sets them.
    """

    default_hidden_widths: ClassVar[list[int]] = [64, 64]
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    #: The modules and tensor shapes that ``check_networks`` last validated.
    _validated_structure: tuple[Any, ...] = ()

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule | None = None,
        net_arch: Any = None,
        activation_fn: type[nn.Module] | str = nn.Tanh,
        layer_norm: bool = False,
        features: FeatureSpec = "raw",
        critic_features: FeatureSpec | None = None,
        action_features: Callable[[Any, int], Any] | None = None,
        bias: bool | None = None,
        initial_weights: Any = None,
        std: str = "learned",
        log_std_init: float = 0.0,
        normalize_observations: bool | None = None,
        scale_actions: bool = True,
        dtype: str = "float32",
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] | str | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 1,
        role: dict[str, Any] | None = None,
        ortho_init: bool = True,
        **extra_kwargs: Any,
    ):
        local_values = locals()
        arguments = {name: local_values[name] for name in _ARGUMENT_NAMES if name != "lr_schedule"}
        reject_unsupported_arguments(extra_kwargs, _ARGUMENT_NAMES)
        reject_sb3_build_methods(type(self))
        extractor_class = resolve_class(
            "features_extractor_class", features_extractor_class or self.default_extractor, None, nn.Module
        )
        super().__init__(
            observation_space,
            action_space,
            extractor_class,
            dict(features_extractor_kwargs or {}),
            normalize_images=checks.flag("normalize_images", normalize_images),
            optimizer_class=resolve_class("optimizer_class", optimizer_class or "Adam", th.optim, th.optim.Optimizer),
            optimizer_kwargs=optimizer_kwargs,
        )
        self.arguments, role = arguments, role or {}
        self.deterministic: bool = role.get("deterministic", False)
        self.critic_reads_action: bool = role.get("critic_reads_action", False)
        self._has_lstsq_critic: bool = role.get("solved_critic", False)
        self.n_critics = checks.whole(1)("n_critics", n_critics)
        if self.n_critics > 2:
            raise ValueError(
                f"n_critics must be 1 or 2, not {n_critics}: the TD3 rule has exactly two critics. Use n_critics=2."
            )
        if self.n_critics > 1 and not role.get("replays", False):
            raise ValueError("n_critics=2 needs DPG with critic='q' and a buffer_size: other variants need n_critics=1")
        self.activation_fn = resolve_class("activation_fn", activation_fn, nn, nn.Module)
        self.layer_norm = checks.flag("layer_norm", layer_norm)
        self.ortho_init = checks.flag("ortho_init", ortho_init)
        self._explicit_bias = checks.optional(checks.flag)("bias", bias)
        self.std = checks.choice("fixed", "learned", "state")("std", std)
        self.log_std_init = checks.number(-30, 30)("log_std_init", log_std_init)
        self.observations = ObservationCodec(observation_space)
        self.actions = create_action_codec(action_space, checks.flag("scale_actions", scale_actions))
        has_images = any(
            is_image_space(component.space, normalized_image=not normalize_images)
            for component in self.observations.components
        )
        self.has_extractor = extractor_class is not FlattenExtractor and (
            extractor_class is not CombinedExtractor or has_images
        )
        if self.deterministic and isinstance(self.actions, BoxActions):
            low, high = self.actions.env_low, self.actions.env_high
            # As in DDPG, `forward` returns actions in [-1, 1], which requires finite bounds on every component.
            self._squash_output = bool(((-UNBOUNDED < low) & (low < high) & (high < UNBOUNDED)).all())
        self._set_architecture(net_arch, role.get("linear_critic", False))
        if normalize_observations is None:
            has_default_extractor = extractor_class in (FlattenExtractor, CombinedExtractor)
            normalize_observations = initial_weights is None and has_default_extractor
        normalize = checks.flag("normalize_observations", normalize_observations)
        with GLOBAL_GENERATOR_LOCK:
            self._build_encoders(features, critic_features, action_features, normalize)
            self._build_networks(action_features is not None, role.get("slope", False))
        self.to(getattr(th, checks.choice("float32", "float64")("dtype", dtype)))
        self.check_networks()
        if initial_weights is not None:
            if not self.linear["pi"]:
                raise ValueError("initial_weights are for a linear actor, not a network; use load_state_dict")
            load_initial_weights(self.actor[0], initial_weights, self.actions.outputs)
        self.uses_optimizer = optimizer_class is not None or bool(optimizer_kwargs)
        if self.uses_optimizer:
            networks = self.get_networks().values()
            self.optimizer = create_optimizer(self.optimizer_class, self.optimizer_kwargs, networks)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _EXTRACTOR_ATTRIBUTES:
            if value is not None:  # SB3's constructor sets None.
                raise ValueError(FIXED_EXTRACTOR_MESSAGE)
        elif name in ("actor", "actor_network"):
            self._modules["actor"] = unwrap_actor(value)
        else:
            super().__setattr__(name, value)

    @property
    def actor_network(self) -> nn.Module:
        """The trained module that maps the output of ``actor_encoder`` to action preferences, [μ, log σ] or μ."""
        network = self._modules["actor"]
        assert network is not None
        return network

    @property
    def actor(self) -> Actor:
        """A wrapper of ``actor_network`` that maps raw observations to actions. Assignment replaces the network."""
        actor = vars(self).get("_actor")
        if actor is None or unwrap_actor(actor) is not self.actor_network:
            actor = Actor(self.actor_network, self.actor_reader, self.actions, self.deterministic)
            vars(self)["_actor"] = actor  # Not registered, so that the weights are saved once.
        return actor

    @cached_property
    def actor_reader(self) -> ObservationReader:
        return ObservationReader(self.observations, self.actor_encoder)

    @cached_property
    def critic_reader(self) -> ObservationReader:
        return ObservationReader(self.observations, self.critic_encoder)

    def _set_architecture(self, net_arch: Any, has_linear_critic: bool) -> None:
        """Set ``self.net_arch`` and ``self.linear`` from the ``net_arch`` argument and the class defaults."""
        actor_widths, critic_widths = parse_net_arch(net_arch)
        if has_linear_critic and critic_widths and not isinstance(net_arch, (list, tuple)):
            raise ValueError(
                f"This critic is linear in its features, so net_arch must give it no hidden layers, not {critic_widths}"
            )
        if self.critic_reads_action:
            if critic_widths == [] and isinstance(net_arch, dict):
                raise ValueError(
                    "net_arch must give critic='q' hidden layers, not []: a linear Q has no maximum in the action"
                )
            critic_widths = critic_widths or [64, 64]
        actor_widths, critic_widths = (
            self.default_hidden_widths if widths is None else widths for widths in (actor_widths, critic_widths)
        )
        self.net_arch = {"pi": actor_widths, "vf": [] if has_linear_critic else critic_widths}
        #: Whether the actor ("pi") and the critic ("vf") are linear maps of fixed features.
        self.linear = {
            "pi": not actor_widths and not self.has_extractor,
            "vf": has_linear_critic or not (critic_widths or self.has_extractor),
        }

    def _build_encoders(self, actor_spec: FeatureSpec, critic_spec: Any, action_features: Any, normalize: bool) -> None:
        """Build the feature maps, the expansion, the normalizer, and the encoders of the actor and the critic."""
        observations, linear, has_raw_features = self.observations, self.linear, get_feature_kind(actor_spec) == "raw"
        if self.has_extractor and not (
            has_raw_features and (get_feature_kind(critic_spec) in (None, "same", "raw") or linear["vf"])
        ):
            raise ValueError(
                f"features and a features extractor exclude each other: expected 'raw', got features={actor_spec!r} "
                f"and critic_features={critic_spec!r}"
            )
        self.actor_features: FeatureMap | None = make_feature_map("features", actor_spec, observations, linear["pi"])
        if critic_spec is None:
            shares_features = not has_raw_features or observations.is_discrete
            if (
                self._has_lstsq_critic
                and self.actor_features is not None
                and self.actor_features.size > MAX_SHARED_LSTSQ_FEATURES
            ):
                shares_features = False
            critic_spec = (
                "raw" if not linear["vf"] else "same" if shares_features else {"kind": "rff", "n_features": 128}
            )
        if critic_spec == "same" and linear["pi"] == linear["vf"]:
            vars(self)["critic_features"] = self.actor_features  # Not registered again, so that it is saved once.
        else:
            critic_spec = actor_spec if critic_spec == "same" else critic_spec
            self.critic_features = make_feature_map("critic_features", critic_spec, observations, linear["vf"])
        if action_features is not None:
            space = self.action_space
            if not (
                callable(action_features) and isinstance(space, spaces.Discrete) and linear["pi"] and has_raw_features
            ):
                raise ValueError(
                    "action_features must be a function, for LinearPolicy with Discrete actions and features='raw'; "
                    f"got {action_features!r}, with action space {space} and features={actor_spec!r}"
                )
            action_values = list(range(space.start, space.start + space.n))
            self.actor_features = UserFeatures(
                action_features, observations.unflatten, observations.create_example(), action_values
            )
        feature_maps = self.actor_features, self.critic_features
        needs_expansion = any(feature_map is None or not feature_map.reads_raw for feature_map in feature_maps)
        self.expansion = Expansion(observations, self.normalize_images) if needs_expansion else None
        self.normalizer = Normalizer(
            np.zeros(0, bool) if self.expansion is None else self.expansion.continuous_mask & normalize
        )
        self.actor_encoder, self.critic_encoder = (
            Encoder.from_feature_map(
                feature_map,
                self.expansion,
                self.normalizer,
                clip=isinstance(feature_map, Polynomial) or not linear[head],
            )
            for feature_map, head in zip(feature_maps, linear, strict=True)
        )

    def _has_bias(self, encoder: Encoder) -> bool:
        is_tabular = isinstance(encoder.features, OneHot) and encoder.active_count == 1
        return not is_tabular if self._explicit_bias is None else self._explicit_bias

    @property
    def _log_std_count(self) -> int:
        return 0 if self.deterministic else self.actions.box_width

    @property
    def _actor_width(self) -> int:
        """The number of outputs of the actor's layers, before ``LogStd``."""
        return self.actions.outputs + (self._log_std_count if self.std == "state" else 0)

    def _build_networks(self, shares_action_weights: bool, has_slope: bool) -> None:
        """Build the actor, the critic, and the optional ``twin`` and ``slope`` networks."""
        #: Whether a linear actor has a bias term.
        self.bias = self._has_bias(self.actor_encoder)
        output_count = self.actions.outputs
        if shares_action_weights:
            actor = nn.Sequential(SharedLinear(self.actor_encoder.size // output_count, output_count))
        else:
            actor = self._create_network("pi", self.actor_encoder, self._actor_width)
        if self._log_std_count:
            actor.append(LogStd(self._log_std_count, self.log_std_init, self.std == "learned", self.actions.mask_size))
        self._modules["actor"] = actor
        self.critic = self._create_network(
            "vf", self.critic_encoder, 1, output_count if self.critic_reads_action else 0
        )
        #: A second Q critic.
        self.twin = self._create_network("vf", self.critic_encoder, 1, output_count) if self.n_critics > 1 else None
        #: The gradient critic's estimate of ∇ₐQ.
        self.slope = self._create_network("vf", self.critic_encoder, output_count) if has_slope else None

    def get_networks(self) -> dict[str, nn.Module]:
        """Return the trainable networks by name."""
        networks = {"actor": self.actor_network, "critic": self.critic, "twin": self.twin, "slope": self.slope}
        return {name: network for name, network in networks.items() if network is not None}

    def _create_network(
        self, head: str, encoder: Encoder, output_count: int, extra_input_count: int = 0
    ) -> nn.Sequential:
        """Create a network that reads the output of ``encoder``.

        :param head: ``"pi"`` for the actor's architecture, or ``"vf"`` for the critic's.
        :param extra_input_count: The number of action columns that follow the encoded observation.
        """
        bias = self._has_bias(encoder)
        if encoder.features is not None and encoder.features.sparse:
            check_bytes(4 * encoder.size * output_count, "The weight table", "Use fewer features.")
            return nn.Sequential(SparseLinear(encoder.size, output_count, bias))
        if self.linear[head]:
            return nn.Sequential(*create_dense_layers([encoder.size, output_count], nn.Identity, False, bias, 0))
        layers, input_count = [], encoder.size
        if self.has_extractor:
            assert self.expansion is not None
            extractor = self.make_features_extractor()
            layers.append(ExtractorLayer(extractor, self.observations, self.expansion.widths))
            input_count = extractor.features_dim
        return nn.Sequential(
            *layers, *self.make_layers(input_count + extra_input_count, self.net_arch[head], output_count)
        )

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """Create an instance of ``features_extractor_class``."""
        return make_extractor(self.features_extractor_class, self.observations, self.features_extractor_kwargs)

    def make_layers(self, inputs: int, hidden: list[int], outputs: int) -> list[nn.Module]:
        """Create the layers of one network. An override may return any torch modules.

        :param inputs: The number of input columns.
        :param hidden: The widths of the hidden layers.
        :param outputs: The number of output columns.
        """
        output_gain = 0.01 if self.ortho_init else None
        return create_dense_layers([inputs, *hidden, outputs], self.activation_fn, self.layer_norm, True, output_gain)

    def check_networks(self) -> None:
        """Raise ``ValueError`` if a network's output has the wrong shape or dtype.

        The networks are run only if a layer or a tensor shape has changed since the previous call.
        """
        actor, output_count = self.actor_network, self.actions.outputs
        networks = self.get_networks()
        modules = tuple(module for network in networks.values() for module in network.modules())
        shapes = [tensor.shape for tensor in (*self.parameters(), *self.buffers())]
        if (modules, shapes) == self._validated_structure:
            return
        actor_width = output_count + self._log_std_count
        if self._log_std_count and type(actor) is nn.Sequential and isinstance(actor[-1], LogStd):
            networks["actor"], actor_width = actor[:-1], self._actor_width  # LogStd would read extra columns as log σ.
        for name, network in networks.items():
            if not list(network.parameters()):
                raise ValueError(f"The {name} has no parameters")
        check_network("actor", networks["actor"], self.actor_encoder, 0, actor_width, self.dtype)
        extra_input_count = output_count if self.critic_reads_action else 0
        check_network("critic", self.critic, self.critic_encoder, extra_input_count, 1, self.dtype)
        if self.twin is not None:
            check_network("twin", self.twin, self.critic_encoder, extra_input_count, 1, self.dtype)
        if self.slope is not None:
            check_network("slope", self.slope, self.critic_encoder, 0, output_count, self.dtype)
        self._validated_structure = modules, shapes

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # Class-specific defaults are stored explicitly, so that any policy class can load the file.
        resolved_defaults = {"net_arch": self.net_arch, "features_extractor_class": self.features_extractor_class}
        return {**self.arguments, **resolved_defaults, "dtype": str(self.dtype).removeprefix("torch.")}

    @property
    def dtype(self) -> th.dtype:
        """The dtype of the weights."""
        return next(self.actor_network.parameters()).dtype


_ARGUMENT_NAMES = list(inspect.signature(PolicyModules.__init__).parameters)[1:-1]
