"""The collector for rules that update from minibatches of SB3's replay buffer."""

import math
from typing import Any

import numpy as np

from sb3_pg.collection.collector import ACTOR_WARMUP_STEPS, Collector, create_transition
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.replay_storage import DelegatingStorage, ReplayStorage
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.batch import create_observation_table
from sb3_pg.estimators.transition import Transition
from sb3_pg.jit import Floats, Record, Table, copy, kernel
from sb3_pg.limits import check_bytes
from sb3_pg.rules.base import ReplayRule
from sb3_pg.settings.dpg import EpisodeFrequency


class WarmupSampler(Record):
    """Samples uniform actions before training starts. The rows of ``ranges`` are centre, half width, low and high."""

    supports_any_dtype = True
    ranges: Table
    #: The mean number of steps for which an action is repeated, and each environment's action (initially NaN).
    mean_hold_steps: float
    held_actions: Table
    persistent_fields = ("held_actions",)

    @kernel
    def select_actions(self, generator: RandomGenerator, actions: Table) -> None:
        """Write ``actions``, of shape (n_envs, action size). Resample a row with probability 1 / mean_hold_steps."""
        center, half_width, low, high = self.ranges[0], self.ranges[1], self.ranges[2], self.ranges[3]
        for i in range(len(actions)):
            if (
                self.mean_hold_steps == 1
                or math.isnan(self.held_actions[i, 0])
                or generator.uniform() * self.mean_hold_steps < 1
            ):
                for j in range(len(center)):
                    self.held_actions[i, j] = min(
                        max(center[j] + half_width[j] * (2 * generator.uniform() - 1), low[j]), high[j]
                    )
        copy(self.held_actions, actions)


class ReplayCollector(Collector):
    """Stores each step, and runs ``gradient_steps`` updates on sampled minibatches at each ``train_freq``."""

    rule: ReplayRule
    transition: Transition
    replay: ReplayStorage
    warmup_sampler: WarmupSampler
    learning_starts: int
    train_freq: int
    #: Whether ``train_freq`` counts episodes instead of steps.
    counts_episodes: bool
    #: −1 means one update for each transition since the previous training phase.
    gradient_steps: int
    replay_fraction: float
    steps_since_training: int
    episodes_since_training: int
    #: The number of updates since the field was last reset.
    update_count: int
    #: Whether the actor was trained or pretrained. It then selects the actions, even while a new buffer fills.
    has_trained_actor: bool
    #: Whether any episode has terminated. If so, the whole buffer is replayed, since only old steps may hold failures.
    has_terminated: bool
    running_return: Floats
    persistent_fields = (
        *Collector.persistent_fields,
        "warmup_sampler",
        "has_trained_actor",
        "has_terminated",
        "steps_since_training",
        "episodes_since_training",
        "running_return",
    )

    def __init__(self, rule_class: type[ReplayRule], policy: PolicyInterface, settings: Any, n_envs: int, rng: Any):
        batch_size = settings.batch_size
        check_bytes(
            2 * batch_size * policy.input_bytes(),
            f"A minibatch of {batch_size:,} steps",
            "Use a smaller batch_size.",
        )
        fields = self.create_common_fields(rule_class, policy, settings, n_envs, rng)
        step, codec, score = fields["step"], self.codec, fields["sampler"].score
        self.context.step_transition = create_transition(self.runtime, np.ones(batch_size), codec.width, score=score)
        obs, next_obs = np.zeros((2, batch_size, step.obs.shape[1]))
        ranges = np.array([codec.midpoint, codec.noise_unit, codec.low, codec.high])
        empty_table = create_observation_table(step.obs[:0].astype(self.runtime.flat_dtype), step.dtype)
        #: The fields of ``replay`` that do not depend on the buffer.
        self.storage_fields: dict[str, Any] = dict(
            observations=empty_table,
            next_observations=empty_table,
            action_center=codec.midpoint,
            action_unit=codec.noise_unit,
            source_envs=np.zeros(n_envs, np.int64),
            step_obs=step.obs,
            step_next_obs=step.next_obs,
            step_rewards=step.rewards,
            sampled_obs=obs,
            sampled_next_obs=next_obs,
            sampled_rewards=np.zeros((batch_size, settings.n_steps)),
            reward_counts=np.zeros(batch_size, np.int64),
        )
        super().__init__(
            step.dtype,
            **fields,
            rule=rule_class(self.context),
            transition=self.context.transition,
            replay=ReplayStorage(step.dtype, **self.storage_fields),
            warmup_sampler=WarmupSampler(step.dtype, ranges=ranges, held_actions=np.full_like(step.actions, np.nan)),
            running_return=self.context.allocate_episode_variable(0.0),
        )
        self.observations = policy.observations
        #: A one-element list with the unnormalised observations of the next step, under ``VecNormalize``.
        self.raw_obs: list[Any] = [None]
        #: The object that calls the buffer's methods, if ``replay`` is a ``DelegatingStorage``.
        self.delegate: Any = None
        #: The buffer's ``pos`` and the bytes of its first row when ``train`` last validated it.
        self.checked_buffer_state = 0, b""

    @property
    def needs_infos(self) -> bool:
        return isinstance(self.replay, DelegatingStorage)

    def apply_settings(self, settings: Any) -> None:
        super().apply_settings(settings)
        self.learning_starts, self.gradient_steps = settings.learning_starts, settings.gradient_steps
        self.train_freq, self.counts_episodes = settings.train_freq, isinstance(settings.train_freq, EpisodeFrequency)
        self.warmup_sampler.mean_hold_steps, self.replay_fraction = settings.warm_up_hold, settings.replay_share

    def start_actor_warmup(self) -> None:
        self.actor_warmup_end_step = self.actor_step_count + ACTOR_WARMUP_STEPS
        self.has_trained_actor = True

    def reset_episodes(self) -> None:
        super().reset_episodes()
        self.statistics.update_moments(self.step.obs)
        if self.delegate is not None:
            self.delegate.truncate_episodes()

    @kernel
    def select_actions(self) -> None:
        if self.step.num_timesteps < self.learning_starts and not self.has_trained_actor:
            self.warmup_sampler.select_actions(self.sampler.generator, self.step.actions)
        else:
            self.encodings.actor.encode(self.step.obs, self.sampler.x)
            self.sampler.select_actions()

    @kernel
    def process_step(self) -> bool:
        step, config, replay, n_envs = self.step, self.config, self.replay, len(self.step.obs)
        self.statistics.update_moments(step.post_reset_obs)
        if config.normalize_reward:
            self.return_scale.add_rewards(step.rewards, 0.0, step.valid_mask, config.gamma, self.running_return)
        if step.any_done:
            self.episode_variables.reset_finished(step.dones)
            for i in range(n_envs):
                self.has_terminated |= step.terminated[i]
                self.episodes_since_training += step.dones[i] and step.valid_mask[i] > 0
        replay.add(step)
        self.steps_since_training += 1
        if (self.episodes_since_training if self.counts_episodes else self.steps_since_training) < self.train_freq:
            return False
        update_count = self.steps_since_training * n_envs if self.gradient_steps < 0 else self.gradient_steps
        self.steps_since_training = self.episodes_since_training = 0
        has_enough_samples = replay.size() * n_envs > self.learning_starts
        if not (
            has_enough_samples
            or (replay.is_full() and (self.has_trained_actor or step.num_timesteps > self.learning_starts))
        ):
            return False
        fraction = 1.0 if self.has_terminated else self.replay_fraction
        window_size = replay.get_window_size(self.actor_step_count // n_envs, fraction)
        self.run_updates(update_count, window_size, step.progress_remaining)
        return True

    @kernel
    def run_updates(self, count: int, window_size: int, progress_remaining: float) -> None:
        """Update the rule on ``count`` minibatches from the latest ``window_size`` steps of each environment."""
        transition, replay = self.transition, self.replay
        self.has_trained_actor = True
        self.schedules.set_progress(progress_remaining)
        transition.unit = self.return_scale.get_unit()
        replay.request_minibatches(count)
        for index in range(count):
            replay.sample(self.sampler.generator, transition, self.config.gamma, window_size)
            if index == 0 and replay.may_alter_samples:  # Else a constant goal would standardise every goal to 0.
                self.update_statistics_from_minibatch()
            self.encodings.encode(replay.sampled_obs, transition.actor_x, transition.x)
            self.encodings.encode(replay.sampled_next_obs, transition.next_actor_x, transition.next_x)
            self.rule.run_update(transition)
            self.update_count += 1

    @kernel
    def update_statistics_from_minibatch(self) -> None:
        """Add the observations of the latest minibatch to the running statistics."""
        observations = self.replay.sampled_obs
        for k in range(len(observations) if len(self.statistics.columns) else 0):
            self.statistics.update_ranges(observations[k : k + 1])
        self.statistics.update_moments(observations)

    def describe_pending_update(self) -> str:
        train_freq = (self.train_freq, "episode") if self.counts_episodes else self.train_freq
        message = (
            f"its replay buffer to hold more than learning_starts={self.learning_starts:,} steps (it holds "
            f"{self.replay.size() * len(self.step.obs):,}), and for train_freq={train_freq}."
        )
        if self.delegate is not None and self.delegate.awaits_episode_end():
            return f"{message} Its steps count only after the first episode has ended."
        if self.is_refilling():
            message += " A saved model does not include the buffer: use save_replay_buffer and load_replay_buffer."
        return message

    def is_refilling(self) -> bool:
        step_count = self.replay.size() * len(self.step.obs)
        return (
            step_count < self.actor_step_count - len(self.step.obs)
            and step_count <= self.learning_starts
            and not self.replay.is_full()
        )

    def get_explained_variance(self) -> float:
        return self.transition.explained_variance()

    def collect_metrics(self) -> dict[str, Any]:
        return {**super().collect_metrics(), **self.transition.figures()}
