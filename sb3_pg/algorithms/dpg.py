"""The deterministic policy gradient (Silver et al. 2014)."""

import warnings
from dataclasses import replace
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg import checks
from sb3_pg.algorithms.arguments import STREAMING_POLICY_KWARGS, collect_constructor_arguments
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.algorithms.serialization.flat_replay_buffer import upgrade_replay_buffer
from sb3_pg.collection.collector import Collector
from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.files import open_atomic_file
from sb3_pg.loop.action_noise import connect_action_noise, vectorize_noise
from sb3_pg.loop.replay.connection import connect_replay_buffer, get_buffer_dependencies
from sb3_pg.loop.replay.construction import check_replay_buffer, create_replay_buffer
from sb3_pg.loop.replay.hindsight import set_goal_env
from sb3_pg.loop.replay.offline_training import train_from_buffer
from sb3_pg.pickles import load_pickle
from sb3_pg.policies import Policy
from sb3_pg.rules.base import BaseRule
from sb3_pg.rules.copdac_batch import BatchCopdac
from sb3_pg.rules.copdac_q import CopdacGQ, CopdacQ
from sb3_pg.rules.ddpg import Ddpg
from sb3_pg.rules.gradient_critic import GradientCritic
from sb3_pg.rules.opdac import Opdac
from sb3_pg.rules.td3 import Td3
from sb3_pg.settings import AUTO, DPGSettings
from sb3_pg.settings.dpg import uses_replay
from sb3_pg.settings.resolver import HyperparameterResolver

_RULES = {"compatible": CopdacQ, "gq": CopdacGQ, "lstsq": BatchCopdac, "gradient": GradientCritic, "q": Opdac}
#: With replay, a critic with more inputs than this gets hidden layers of twice the default width.
_WIDE_CRITIC_THRESHOLD = 10


class DPG(PolicyGradient):
    """The off-policy deterministic policy gradient, for ``Box`` actions.

    θ += α ∇θ μ(s) ∇ₐQ(s, a) at a = μ(s). With replay, ``n_critics`` in ``policy_kwargs`` sets the number of Q networks.

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of one.
    :param env: The environment, or its Gymnasium id.
    :param learning_rate: The actor's learning rate, or a function of the progress remaining.
    :param critic: ``"compatible"`` (COPDAC-Q), ``"gq"`` (COPDAC-GQ), ``"lstsq"`` (compatible, refitted on batches),
        ``"gradient"`` (a network for ∇ₐQ) or ``"q"`` (a network for Q).
    :param natural: Whether the actor steps along w, which is the natural gradient. It requires one of the first three
        critics.
    :param action_noise: An SB3 ``ActionNoise``, on the [−1, 1] scale. None gives Gaussian noise with the policy's
        ``log_std_init``.
    :param auxiliary_learning_rate: The learning rate of the compatible weights w, or of the gradient critic.
    :param correction_learning_rate: The learning rate of COPDAC-GQ's correction weights u.
    :param n_steps: With replay, the number of rewards in an n-step target. For ``"lstsq"``, the number of steps per
        environment in a batch.
    :param buffer_size: The capacity of the replay buffer in steps, for ``critic="q"``. 0 disables replay. Replay is the
        default for a network actor, and whenever another replay argument is passed.
    :param replay_buffer_class: A subclass of SB3's ``ReplayBuffer``, such as ``HerReplayBuffer``. None selects
        ``ReplayBuffer`` or ``DictReplayBuffer``.
    :param replay_buffer_kwargs: Further arguments of the buffer's constructor.
    :param optimize_memory_usage: Whether the buffer stores each observation once. As in SB3, it needs
        ``handle_timeout_termination=False`` in ``replay_buffer_kwargs``.
    :param learning_starts: The number of steps in the replay buffer before the first update.
    :param batch_size: The size of a replayed minibatch.
    :param tau: The Polyak coefficient τ of the target networks.
    :param train_freq: The number of steps between training phases, or ``(n, "episode")``.
    :param gradient_steps: The number of updates per training phase. −1 means one per collected step.
    :param policy_delay: The number of critic updates per update of the actor and the target networks.
    :param target_policy_noise: The standard deviation of the smoothing noise on target actions.
    :param target_noise_clip: The maximum absolute value of that smoothing noise.
    :param warm_up_hold: The mean number of steps for which a random action is repeated, before ``learning_starts``.
    :param replay_share: The most recent fraction of the steps from which minibatches are sampled, until an episode
        terminates.
    :param restraint: With replay, the coefficient of the penalty on actor outputs outside the action bounds.
    :param critic_learning_rate: The critic's learning rate, or a function of the progress remaining.
    :param gamma: The discount factor.
    :param preset: ``"textbook"`` selects the defaults of the published algorithm. None selects the tuned defaults.
    :param step_rule: The optimizer: ``"sgd"``, ``"bounded"`` or ``"adam"``.
    :param max_grad_norm: The norm to which a gradient is clipped before the step rule, or None for no clipping.
    :param normalize_reward: Whether rewards are divided by the running scale of the return, with outliers clipped.
    :param settling_steps: The time scale of the actor's step size decay, in timesteps. None disables the decay.
    :param stats_window_size: The number of episodes that the ``rollout/`` metrics average over.
    :param tensorboard_log: The directory for TensorBoard logs, or None.
    :param policy_kwargs: Further arguments of the policy's constructor.
    :param verbose: 1 prints the metrics and the back ends.
    :param seed: Seeds the initial weights, the environment and the model's random generators.
    :param device: A torch device. ``"auto"`` selects a GPU only for a large policy.
    :param _init_setup_model: Whether the constructor builds the policy. ``load`` passes False.
    :param kwargs: The options of a custom rule, and arguments of other SB3 algorithms at their neutral defaults.
    """

    rule_class = CopdacQ
    action_spaces = (spaces.Box,)
    batch_size: int

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = AUTO,
        *,
        critic: str = AUTO,
        natural: bool = DPGSettings.natural,
        action_noise: ActionNoise | None = DPGSettings.action_noise,
        auxiliary_learning_rate: float | Schedule = AUTO,
        correction_learning_rate: float | Schedule = AUTO,
        n_steps: int = AUTO,
        buffer_size: int = AUTO,
        replay_buffer_class: type[ReplayBuffer] | None = DPGSettings.replay_buffer_class,
        replay_buffer_kwargs: dict[str, Any] | None = DPGSettings.replay_buffer_kwargs,
        optimize_memory_usage: bool = DPGSettings.optimize_memory_usage,
        learning_starts: int = AUTO,
        batch_size: int = AUTO,
        tau: float = AUTO,
        train_freq: int | tuple[int, str] = AUTO,
        gradient_steps: int = AUTO,
        policy_delay: int = AUTO,
        target_policy_noise: float = AUTO,
        target_noise_clip: float = AUTO,
        warm_up_hold: int = AUTO,
        replay_share: float = AUTO,
        restraint: float = AUTO,
        critic_learning_rate: float | Schedule = AUTO,
        gamma: float = DPGSettings.gamma,
        preset: str | None = DPGSettings.preset,
        step_rule: str = AUTO,
        max_grad_norm: float | None = DPGSettings.max_grad_norm,
        normalize_reward: bool = AUTO,
        settling_steps: int | None = AUTO,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ):
        super().__init__(**collect_constructor_arguments(locals()))

    def select_rule(self, settings: DPGSettings) -> type[BaseRule]:
        return (Td3 if self.policy.n_critics > 1 else Ddpg) if uses_replay(settings) else _RULES[settings.critic]

    def get_default_policy_kwargs(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        defaults = super().get_default_policy_kwargs(resolver)
        if resolver.critic == "q":
            defaults.pop("critic_features", None)
        has_twin = resolver.custom_rule.uses_network("twin") if resolver.custom_rule else not resolver.textbook
        critic_kwargs = {"n_critics": 2} if has_twin else {}
        if resolver.textbook:
            return {**defaults, **critic_kwargs}
        if not uses_replay(resolver):
            return {**STREAMING_POLICY_KWARGS, "log_std_init": -0.2}
        input_size = resolver.observations.width + spaces.flatdim(resolver.action_space)
        architecture = {"net_arch": {"vf": [128, 128]}} if input_size > _WIDE_CRITIC_THRESHOLD else {}
        return {**STREAMING_POLICY_KWARGS, **architecture, "log_std_init": -1.1, **critic_kwargs}

    def get_policy_role(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        return {
            "deterministic": True,
            "linear_critic": resolver.critic in ("gq", "lstsq"),
            "solved_critic": resolver.critic == "lstsq",
            "critic_reads_action": resolver.critic == "q",
            "replays": uses_replay(resolver),
            "slope": resolver.critic == "gradient",
        }

    def adapt_settings(self, settings: DPGSettings) -> DPGSettings:
        if self.policy.std == "state":
            raise ValueError(
                "Expected std='fixed' or 'learned' for DPG, got std='state'. Set the exploration noise with "
                "log_std_init or action_noise."
            )
        noise = vectorize_noise(settings.action_noise, self.n_envs, self.policy.actions.width)
        return super().adapt_settings(replace(settings, action_noise=noise))

    @property
    def replay_buffer(self) -> Any:
        """SB3's replay buffer, or None without replay. A model with no environment creates it on first access."""
        if vars(self).get("replay_buffer") is None and "policy" in vars(self):
            settings = self._hyperparameters.settings
            if uses_replay(settings):
                self.replay_buffer = create_replay_buffer(self.policy, settings, self.n_envs, self.env, self.device)
        return vars(self).get("replay_buffer")

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        vars(self)["replay_buffer"] = buffer

    def _get_collector_dependencies(self) -> tuple[Any, ...]:
        buffer_objects = get_buffer_dependencies(vars(self).get("replay_buffer"))
        return *super()._get_collector_dependencies(), *buffer_objects, self._vec_normalize_env, self.env

    def _build_collector(self) -> Collector:
        has_buffer = self.env is not None or vars(self).get("replay_buffer") is not None
        if has_buffer and uses_replay(self._hyperparameters.settings):
            self._adopt_replay_buffer(self.replay_buffer, "model.replay_buffer")
        collector = super()._build_collector()
        if has_buffer and isinstance(collector, ReplayCollector):
            connect_replay_buffer(collector, self.replay_buffer, self.policy, self.env)
        return collector

    def _adopt_replay_buffer(self, buffer: Any, source: Any) -> None:
        """Migrate and validate ``buffer``, and make it this model's. ``source`` names it in an error message."""
        buffer = upgrade_replay_buffer(buffer, self.policy, self._hyperparameters.settings)
        check_replay_buffer(buffer, self.policy, self.n_envs, source)
        set_goal_env(buffer, self.env)
        buffer.device = self.device
        self.replay_buffer = buffer

    def _require_replay(self, method_name: str) -> None:
        if not uses_replay(self.settings):
            raise ValueError(
                f"Expected critic='q' and buffer_size > 0 for {method_name}, which needs a replay buffer, got "
                f"critic={self.critic!r} and buffer_size={self.buffer_size}"
            )

    def _apply_settings(self, collector: Collector) -> None:
        super()._apply_settings(collector)
        connect_action_noise(collector, self._hyperparameters.settings.action_noise)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Update the networks from the whole replay buffer, without stepping the environment.

        :param gradient_steps: The number of updates.
        :param batch_size: The size of each minibatch. None selects the model's ``batch_size``.
        """
        self._require_replay("train")
        gradient_steps, model_batch_size = checks.whole(0)("gradient_steps", gradient_steps), self.batch_size
        self.batch_size = checks.whole(1)("batch_size", model_batch_size if batch_size is None else batch_size)
        try:
            train_from_buffer(self, gradient_steps)
        finally:
            self.batch_size = model_batch_size

    def save_replay_buffer(self, path: Any) -> None:
        """Write the replay buffer to ``path``. ``save`` does not include it."""
        if self.replay_buffer is None:
            warnings.warn(
                "This DPG has no replay buffer to save: that needs critic='q' and buffer_size > 0, got "
                f"critic={self.critic!r} and buffer_size={self.buffer_size}",
                stacklevel=2,
            )
            return
        with open_atomic_file(path, ".pkl") as file:
            save_to_pkl(file, self.replay_buffer)  # type: ignore[arg-type]

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Read a buffer that ``save_replay_buffer`` of DPG or of an SB3 algorithm wrote.

        :param truncate_last_traj: For a ``HerReplayBuffer``, whether its unfinished episodes end at the last step.
            Pass False if the environments continue those episodes.
        """
        self._require_replay("load_replay_buffer")
        self._adopt_replay_buffer(load_pickle(path), path)
        if truncate_last_traj and isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.truncate_last_trajectory()
