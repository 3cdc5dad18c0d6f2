"""The public policy classes, with their prediction and serialization methods."""

import math
import os
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_pg.files import open_atomic_file
from sb3_pg.pickles import PYTHON_VERSION, load_torch_file
from sb3_pg.policies.actions import BoxActions
from sb3_pg.policies.base import PolicyModules
from sb3_pg.policies.mixed_actions import MixedActions
from sb3_pg.policies.runtime import PolicyRuntime

#: With ``device="auto"``, a policy with fewer weights than this stays on the CPU.
MIN_GPU_PARAMETER_COUNT = 1_000_000


class Policy(PolicyModules):
    """The base class of the policies.

    ``predict`` and training run on NumPy arrays, through ``runtime``. The other methods implement SB3's interface
    on torch tensors.
    """

    _runtime: PolicyRuntime | None = None
    #: The generator from which ``predict`` samples actions. Training uses a separate one.
    rng: np.random.Generator | None = None
    #: SB3's flag for whether the actor and the critic share a features extractor.
    share_features_extractor = False

    def runtime(self) -> PolicyRuntime:
        """Return the NumPy view of the modules, rebuilding it if they have changed."""
        runtime = self._runtime
        if runtime is None or runtime.change_detector.has_changed() or runtime.log_std_init != self.log_std_init:
            self.check_networks()
            runtime = self._runtime = PolicyRuntime(self)
        return runtime

    def input_bytes(self) -> int:
        """Return the size in bytes of one encoded observation: the larger of the actor's and the critic's."""
        return self.dtype.itemsize * max(self.actor_encoder.active_count, self.critic_encoder.active_count)

    def actor_checksum(self) -> float:
        """Return the sum of the absolute values of the actor's weight matrices, to detect changes to them."""
        return float(
            sum(parameter.detach().double().abs().sum() for parameter in self.actor.parameters() if parameter.ndim > 1)
        )

    def protect_given_weights(self) -> bool:
        """Freeze the observation statistics if they are empty and the actor's weights have been modified.

        Pretrained weights, such as those from behaviour cloning, expect unnormalized observations. Updating the
        statistics would change all their actions.

        :return: Whether this call froze the statistics.
        """
        normalizer = self.normalizer
        has_empty_statistics = normalizer.enabled and not (normalizer.count.item() or normalizer.frozen.item())
        is_pretrained = has_empty_statistics and not math.isclose(
            self.actor_checksum(), normalizer.initial_actor_checksum.item()
        )
        normalizer.frozen |= is_pretrained
        return is_pretrained

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_runtime", "_compiled_call_impl")}

    def save(self, path: str | os.PathLike) -> None:
        """Save the policy to ``path``, for ``load``. If saving fails, an existing file is unchanged."""
        with open_atomic_file(path) as file:
            contents = {"state_dict": self.state_dict(), "data": self._get_constructor_parameters()}
            th.save({**contents, "python_version": PYTHON_VERSION}, file, pickle_module=cloudpickle)

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Load a policy that ``save`` wrote. Like a model's zip, the file can execute arbitrary code."""
        contents = load_torch_file(path)
        policy = cls(**contents["data"])
        policy.load_state_dict(contents["state_dict"])
        policy.set_training_mode(False)
        policy.place(device)
        return policy

    def place(self, device: th.device | str) -> None:
        """Move the policy to ``device``. ``"auto"`` selects a GPU only from ``MIN_GPU_PARAMETER_COUNT`` parameters."""
        is_small = sum(parameter.numel() for parameter in self.parameters()) < MIN_GPU_PARAMETER_COUNT
        target_device = get_device("cpu" if device == "auto" and is_small else device)
        if any(parameter.device != target_device for parameter in self.parameters()):
            self.to(target_device)
        if self.uses_optimizer:  # Reloading moves any optimizer state that was allocated at construction.
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def load_from_vector(self, vector: np.ndarray) -> None:
        """Set the parameters from a flat ``vector``, as returned by ``parameters_to_vector``."""
        th.nn.utils.vector_to_parameters(th.as_tensor(vector).to(self.device, self.dtype, copy=True), self.parameters())

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Compute the action for one observation, or the actions for a batch, without updating the statistics.

        :param deterministic: Whether to return the mode of the distribution instead of a sample.
        :param action_masks: True for each valid discrete action.
        :return: The actions in the environment's units, and ``state`` unchanged. For a Tuple or Dict action space, an
            action is a tuple or a dict, and a batch is an object array of those.
        """
        if type(self)._predict is not Policy._predict:
            if action_masks is not None:
                raise ValueError(f"{type(self).__name__} has its own _predict, which cannot take action_masks")
            if isinstance(self.actions, MixedActions):
                raise ValueError(
                    f"{type(self).__name__} has its own _predict, which cannot return actions of {self.action_space}: "
                    "override predict instead"
                )
            return super().predict(observation, state, episode_start, deterministic)
        runtime = self._runtime
        if runtime is None or runtime.actor_change_detector.has_changed():
            runtime = self.runtime()
        codec = self.observations
        is_flat = codec.is_flat(observation)
        flat_obs, is_batch = (
            (observation, False) if is_flat else codec.parse_observation(observation, runtime.flat_dtype)
        )
        is_stochastic = not (deterministic or self.deterministic)
        with runtime.lock:
            actions = runtime.get_predictor(
                len(flat_obs) if is_batch else 1, self.generator() if is_stochastic else None
            ).predict(flat_obs, is_stochastic, action_masks)
        if is_batch:
            return actions, state
        return actions[0] if actions.dtype.hasobject else actions[0, ...], state

    def generator(self) -> np.random.Generator:
        """Return ``rng``. If it is unset, seed a new generator from NumPy's global one."""
        self.rng = self.rng or np.random.default_rng(np.random.randint(2**31))
        return self.rng

    def obs_to_tensor(self, observation: Any) -> tuple[PyTorchObs, bool]:
        flat_obs, is_batch = self.observations.parse_observation(observation, np.dtype(np.float64))
        return self.observations.to_tensors(flat_obs, self.device), is_batch

    @property
    def pi_features_extractor(self) -> nn.Module:
        """The actor's features extractor."""
        return self.actor_reader.get_extractor(self.actor_network)

    @property
    def vf_features_extractor(self) -> nn.Module:
        """The critic's features extractor."""
        return self.critic_reader.get_extractor(self.critic)

    @property
    def features_extractor(self) -> nn.Module:  # type: ignore[override]
        """The actor's features extractor, as in an SB3 policy with ``share_features_extractor=False``."""
        return self.pi_features_extractor

    def extract_features(self, obs: PyTorchObs, features_extractor: nn.Module | None = None) -> Any:
        """Return the output of ``features_extractor`` for ``obs``. For None, return the actor's and the critic's."""
        if features_extractor is None:
            return self.actor.extract_features(obs), self.critic_reader.extract_features(self.critic, obs)
        if features_extractor is self.pi_features_extractor:
            return self.actor.extract_features(obs)
        if features_extractor is self.vf_features_extractor:
            return self.critic_reader.extract_features(self.critic, obs)
        return super().extract_features(obs, features_extractor)  # type: ignore[arg-type]

    def actor_output(self, obs: PyTorchObs) -> th.Tensor:
        """Compute the action preferences, [μ, log σ] or μ for raw observations, in the policy's action units."""
        return self.actor_network(self.actor_reader.encode_observations(self.actor_network, obs))

    def get_distribution(self, obs: PyTorchObs, action_masks: Any = None) -> Distribution:
        """Return the action distribution: in the environment's units for a Box, and zero-based for discrete actions."""
        if self.deterministic:
            raise TypeError("A deterministic policy has no distribution; call predict")
        return self.actions.create_torch_distribution(self.actor_output(obs), action_masks)

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        """Compute the critic's values in the reward's units, of shape (n, 1). A Q critic returns Q(s, μ(s))."""
        x = self.critic_reader.encode_observations(self.critic, obs)
        if self.critic_reads_action:
            assert isinstance(self.actions, BoxActions)
            action = self.actor_output(obs).clamp(x.new_tensor(self.actions.low), x.new_tensor(self.actions.high))
            x = th.cat([x, action], dim=1)
        mean_square_return = self.normalizer.return_moments[1]  # A tensor, so torch.export can trace it.
        return self.critic(x) * th.where(mean_square_return > 0, mean_square_return.sqrt(), 1.0).to(self.dtype)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Any, action_masks: Any = None
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """Return the values (n, 1), the log-probabilities (n,) of environment ``actions``, and the entropies (n,)."""
        distribution = self.get_distribution(obs, action_masks)
        log_prob = distribution.log_prob(self.actions.convert_tensor_from_env(actions))
        return self.predict_values(obs), log_prob, distribution.entropy()

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Any:
        """Return actions, values and log-probabilities, like PPO's policy. For DPG, return only the actions."""
        actions = self._predict(obs, deterministic)
        return actions if self.deterministic else (actions, *self.evaluate_actions(obs, actions)[:2])

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        codec = self.actions
        if self.squash_output:
            return self.actor(observation)
        if self.deterministic:
            assert isinstance(codec, BoxActions)
            mean = codec.compute_tensor_mean(self.actor_output(observation))
            return codec.convert_tensor_to_env(
                mean.clamp(mean.new_tensor(codec.env_low), mean.new_tensor(codec.env_high))
            )
        return codec.convert_tensor_to_env(self.get_distribution(observation).get_actions(deterministic))


class LinearPolicy(Policy):
    """A policy whose actor is linear in fixed ``features``, and is initialized to zero."""

    default_hidden_widths: ClassVar[list[int]] = []

    def _set_architecture(self, net_arch: Any, has_linear_critic: bool) -> None:
        super()._set_architecture(net_arch, has_linear_critic)
        if self.net_arch["pi"]:
            raise ValueError(
                f"LinearPolicy has no hidden layers, but net_arch gives its actor {self.net_arch['pi']}; "
                "use net_arch=dict(vf=[...]) for an MLP critic"
            )


class MlpPolicy(Policy):
    """A policy whose actor and critic are MLPs, by default with two hidden layers of 64 units."""


class CnnPolicy(Policy):
    """A policy for images: SB3's NatureCNN, followed by a linear layer."""

    default_hidden_widths: ClassVar[list[int]] = []
    default_extractor = NatureCNN


class MultiInputPolicy(Policy):
    """A policy for Dict and Tuple observations: an MLP on each image's CNN features and the other components."""

    default_extractor = CombinedExtractor
