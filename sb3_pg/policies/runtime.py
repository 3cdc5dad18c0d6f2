"""The NumPy view of a policy's torch modules, and detection of the changes that invalidate it."""

import gc
import threading
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pg.approximators import Approximator
from sb3_pg.collection.predictor import Predictor
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.deterministic import Deterministic
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.mixed import Mixed
from sb3_pg.distributions.softmax import Softmax
from sb3_pg.estimators.returns import ReturnScale
from sb3_pg.features.encoding import ActorCriticEncoding
from sb3_pg.optimizers.step_rules import StepRule
from sb3_pg.policies.actions import BoxActions
from sb3_pg.policies.approximators import ModuleApproximator, make_approximator
from sb3_pg.policies.approximators.layers import get_hooks
from sb3_pg.policies.approximators.step_rules import DeviceStep, OptimizerStep
from sb3_pg.policies.base import PolicyModules

#: The largest batch size for which ``predict`` caches its buffers.
_MAX_CACHED_BATCH_SIZE = 1024
_get_address, _get_requires_grad = th.Tensor.data_ptr, attrgetter("requires_grad")


class ModuleChangeDetector:
    """Detects, in a few microseconds, that a module, tensor or hook was replaced, added, moved or frozen.

    :param forward_modules: If set, detect only changes to the forward pass of these children of ``root``.
    """

    def __init__(self, root: nn.Module, forward_modules: Sequence[nn.Module | None] | None = None):
        children = (
            root.children() if forward_modules is None else [child for child in forward_modules if child is not None]
        )
        modules = [module for child in children for module in child.modules()]
        registries: list[Any] = [root._modules, root._parameters]
        for module in modules:
            member_registries = [module._modules, module._parameters, module._buffers]
            if forward_modules is None:
                registries += [*member_registries, *get_hooks(module)]
            else:  # Adding a member to a leaf module does not change its output.
                registries += [*filter(None, member_registries), module._forward_hooks, module._forward_pre_hooks]
        self._registries, self._entries = registries, gc.get_referents(*registries)  # All entries, in one call.
        parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
        self._tensors = [*parameters, *(buffer for module in modules for buffer in module.buffers(recurse=False))]
        self._tracked_parameters = parameters if forward_modules is None else []
        self._tensor_state = self._get_tensor_state()

    def _get_tensor_state(self) -> list[int]:
        return [*map(_get_address, self._tensors), *map(_get_requires_grad, self._tracked_parameters)]

    def has_changed(self) -> bool:
        entries = gc.get_referents(*self._registries)
        has_same_entries = len(entries) == len(self._entries) and all(map(is_, entries, self._entries, strict=True))
        return not has_same_entries or self._get_tensor_state() != self._tensor_state


class PolicyRuntime:
    """The approximators, encoders and distribution of a policy, as objects that the kernels can use."""

    def __init__(self, policy: PolicyModules):
        network_parameters = [
            parameter for network in policy.get_networks().values() for parameter in network.parameters()
        ]
        if len(set(network_parameters)) != len(network_parameters):
            raise ValueError("The actor and the critic must not share parameters")
        unowned_names = [
            name
            for name, parameter in policy.named_parameters()
            if parameter.requires_grad and parameter not in set(network_parameters)
        ]
        if unowned_names:
            raise ValueError(
                f"{unowned_names} would never be learned: a trainable parameter belongs in the actor or critic"
            )
        self.actor = make_approximator(policy.actor_network, policy.actor_encoder.active_count)
        self.critic = make_approximator(policy.critic, policy.critic_encoder.active_count)
        self.twin = None if policy.twin is None else make_approximator(policy.twin, policy.critic_encoder.active_count)
        self.slope = (
            None if policy.slope is None else make_approximator(policy.slope, policy.critic_encoder.active_count)
        )
        self.approximators: list[Approximator] = [self.actor, self.critic, *filter(None, [self.twin, self.slope])]
        self.dtype = dtype = self.actor.dtype
        if any(approximator.dtype != dtype for approximator in self.approximators):
            raise ValueError(
                f"The actor and the critic must have the same dtype, got {[str(f.dtype) for f in self.approximators]}"
            )
        self.actions, self.deterministic = policy.actions, policy.deterministic
        self.optimizer = policy.optimizer if policy.uses_optimizer else None
        self.log_std_init = policy.log_std_init
        self.distribution = self.make_distribution(std=0.0)

        width, shares_encoder = policy.observations.width, policy.critic_encoder == policy.actor_encoder
        self.flat_dtype = policy.observations.get_flat_dtype(dtype)
        self.statistics = policy.normalizer.create_statistics(policy.observations)
        kernel_args = width, dtype, self.statistics
        self.encode_actor = policy.actor_encoder.create_kernel(*kernel_args, clips_outliers=True)
        self.encode_critic = (
            self.encode_actor if shares_encoder else policy.critic_encoder.create_kernel(*kernel_args, True)
        )
        self._prediction_encoding = policy.actor_encoder.create_kernel(*kernel_args, clips_outliers=False)
        self.encodings = ActorCriticEncoding(
            dtype, actor=self.encode_actor, critic=self.encode_critic, is_shared=shares_encoder
        )
        self.return_scale = ReturnScale(dtype, moments=policy.normalizer.return_moments.numpy())

        #: Serializes calls to the predictor, whose buffers are not thread-safe.
        self.lock = threading.RLock()
        self._predictor: Predictor | None = None
        self.change_detector = ModuleChangeDetector(policy)
        self.actor_change_detector = ModuleChangeDetector(
            policy, [policy.actor_network, policy.actor_encoder.normalizer, policy.actor_features]
        )

    def wrap_step_rule(
        self, step_rule: StepRule, name: str, approximator: ModuleApproximator, allows_optimizer: bool
    ) -> Any:
        """Return the step rule of the learner ``name``: the torch optimizer, or ``step_rule`` on its device."""
        if self.optimizer is not None and allows_optimizer:
            return OptimizerStep(name, approximator, self.optimizer, step_rule.max_norm)
        return step_rule if approximator.on_host else DeviceStep(step_rule, approximator)

    def make_distribution(self, std: float) -> Distribution:
        """Create the compiled action distribution. ``std`` is the exploration σ of a deterministic policy."""
        codec = self.actions
        if not codec.box_width:
            return Softmax(codec.get_head_sizes(), self.dtype)
        boxes = [part.codec for part in codec.parts if isinstance(part.codec, BoxActions)]
        low, high = np.concatenate([box.low for box in boxes]), np.concatenate([box.high for box in boxes])
        if self.deterministic:
            return Deterministic(low, high, std, self.dtype)
        gaussian = Gaussian(low, high, self.dtype, self.log_std_init)
        return Mixed(Softmax(codec.get_head_sizes(), self.dtype), gaussian) if codec.mask_size else gaussian

    def get_predictor(self, batch_size: int, rng: np.random.Generator | None) -> Predictor:
        """Return a predictor for ``batch_size`` observations that samples from ``rng``, reusing the cached one."""
        predictor = self._predictor
        if predictor is None or predictor.rows != batch_size:
            tape = self.actor.create_tape(batch_size)
            predictor = Predictor(tape, self._prediction_encoding, self.distribution, self.actions, batch_size)
            self._predictor = predictor if batch_size <= _MAX_CACHED_BATCH_SIZE else None
        if rng is not None and rng is not predictor.generator.rng:
            predictor.generator.rng = rng
        return predictor

    def update_statistics(self, flat_obs: np.ndarray) -> None:
        """Add flat observations of shape (n, width) to the running statistics."""
        observations = np.require(flat_obs, np.float64, ["C", "W"])
        for observation in observations:
            self.statistics.update_ranges(observation[None])
        self.statistics.update_moments(observations)

    def describe_backends(self) -> str:
        """Return the back ends of the actor and the critic, such as ``"compiled actor, sparse critic"``."""
        return f"{self.actor.name} actor, {self.critic.name} critic"
