"""Sampling of an algorithm's gradient estimates while its actor is frozen."""

import sys
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.rules.base import ReplayRule

#: For an online algorithm, a sample is one episode, truncated at this many steps per environment.
MAX_SAMPLE_STEPS = 1000
#: The steps per environment in one sample of the average-reward objective, which has no episodes.
AVERAGE_REWARD_SAMPLE_STEPS = 100
#: Samples are summed in this many consecutive groups, which are nearly independent even if adjacent samples are not.
GROUP_COUNT = 40


class GradientSampler(BaseCallback):
    """
    Records the actor's update directions. ``collect_samples`` fills the arrays, which have one row per group.

    A sample is a sum of update directions over steps, in reward units. ``gradient_sums / episode_counts`` estimates
    the gradient of the return, and ``gradient_sums / step_counts`` that of the average reward.

    :param model: A disposable copy of a model. Sampling modifies it.
    :param warmup: The number of steps for which the critics train before they are frozen too.
    """

    model: Any

    def __init__(self, model: Any, n_samples: int, warmup: int):
        super().__init__()
        self.model, self.n_samples, self.warmup = model, n_samples, warmup
        self.average_reward: bool = getattr(model, "average_reward", False)
        self.uses_replay = isinstance(model.rule, ReplayRule)
        group_count, self._actor = min(GROUP_COUNT, n_samples), model.rule.actor
        self.gradient_sums = np.zeros((group_count, len(self._actor.weights)))
        self.squared_norm_sums, self.sample_counts, self.episode_counts, self.step_counts = np.zeros((4, group_count))
        self._recorded_count = 0
        #: The vectorized steps and the finished episodes in the current sample.
        self._current_step_count = self._current_episode_count = 0
        #: The finished episodes, modulo the number of environments. It carries over between samples.
        self._pending_episode_count = 0
        self._is_recording = False

    def collect_samples(self) -> None:
        """Freeze the actor, and run ``model.learn`` until ``n_samples`` samples are recorded."""
        if self.uses_replay:
            self.model.learning_starts = 0
        self.model.policy.normalizer.frozen.fill_(1)
        self._actor.hold()
        if not self.warmup:
            self._freeze_critics()
        self.model.learn(sys.maxsize, self, log_interval=None)

    def _freeze_critics(self) -> None:
        """Freeze every learner, and the running return scale, which is the unit of the critics' output."""
        model = self.model
        for learner in model.rule.get_learners().values():
            learner.hold()
        model.policy.normalizer.freeze_return_scale()
        self._value_scale = model.policy.normalizer.value_scale
        if model.rollout_buffer is not None:  # A least-squares critic would scale its w by each batch's rewards.
            model.normalize_reward = False

    def _on_step(self) -> bool:
        model, done_count = self.model, int(np.count_nonzero(self.locals["dones"]))
        self._current_step_count += 1
        self._current_episode_count += done_count
        if model.rollout_buffer is not None or self.uses_replay:
            is_complete = self._actor.direction_count > 0
        elif self.average_reward:
            is_complete = self._current_step_count == AVERAGE_REWARD_SAMPLE_STEPS
        else:
            self._pending_episode_count += done_count
            is_complete = self._pending_episode_count >= model.n_envs or self._current_step_count == MAX_SAMPLE_STEPS
            self._pending_episode_count %= model.n_envs
        if is_complete:
            self._finish_sample()
        return self._recorded_count < self.n_samples

    def _finish_sample(self) -> None:
        direction, actor_step_count = self._actor.take_report()
        if self._is_recording:
            self._add_sample(self._value_scale * direction, actor_step_count)
        elif self.num_timesteps >= self.warmup:
            # The first sample is discarded, because it may include steps from before the model was copied.
            self._is_recording = True
            self._freeze_critics()
        self._current_episode_count = self._current_step_count = 0

    def _add_sample(self, direction: np.ndarray, actor_step_count: int) -> None:
        """Convert ``direction`` from the rule's mean to a sum over steps, and add it to the current group."""
        model, buffer = self.model, self.model.rollout_buffer
        if not actor_step_count:
            raise ValueError(f"The rule of {type(model).__name__} must update its actor in each sample, but did not")
        step_count, episode_count = self._current_step_count * model.n_envs, self._current_episode_count
        if self.uses_replay:  # Each actor step is a mean over a minibatch.
            sample = direction * step_count / actor_step_count
        elif buffer is None:  # Each actor step is a mean over the environments.
            sample = direction * model.n_envs
        elif buffer.batch.bootstraps:  # The direction is a mean over the batch's steps.
            sample = direction * buffer.pos
        else:  # The direction is a mean over complete episodes.
            episode_count = buffer.batch.episodes
            sample = direction * episode_count
        if not np.isfinite(sample).all():
            raise ValueError(f"The actor's update direction must be finite, got {sample}")
        group_index = self._recorded_count * len(self.gradient_sums) // self.n_samples
        self.gradient_sums[group_index] += sample
        self.squared_norm_sums[group_index] += sample @ sample
        self.sample_counts[group_index] += 1
        self.episode_counts[group_index] += episode_count
        self.step_counts[group_index] += step_count
        self._recorded_count += 1
