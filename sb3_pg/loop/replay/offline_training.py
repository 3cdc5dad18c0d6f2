"""Updates a model from its replay buffer without stepping an environment."""

import math
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer

from sb3_pg.blas_threads import limit_blas_threads
from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.loop.metrics import record_training_metrics
from sb3_pg.loop.replay import layout
from sb3_pg.loop.replay.connection import read_buffer_state

#: The number of updates between returns to Python, which handles Ctrl-C.
_BLOCK_UPDATE_COUNT = 256
#: The rounding error that is tolerated beyond the bounds of a stored action.
_ACTION_TOLERANCE = 1e-3


def train_from_buffer(model: Any, gradient_steps: int) -> None:
    """Run ``gradient_steps`` updates on minibatches from all of ``model.replay_buffer``, and record the metrics."""
    buffer, collector = model.replay_buffer, model.collector
    if isinstance(buffer, HerReplayBuffer) and buffer.env is None:
        raise ValueError("HerReplayBuffer computes rewards with the environment: call set_env, or pass env to load")
    read_buffer_state(buffer, collector)
    if not (size := collector.replay.size()):
        raise ValueError(
            f"train needs a transition, or with HER a finished episode, but the replay buffer has {buffer.size()} "
            "steps and none can be sampled. Call replay_buffer.add, load_replay_buffer or learn first."
        )
    if not gradient_steps:
        return
    _check_new_transitions(buffer, collector)
    if model.policy.protect_given_weights():
        collector.start_actor_warmup()
    for approximator in collector.runtime.approximators:
        if not approximator.on_host:  # The caller may have changed the weights on their device.
            approximator.get_weights()
    _update_observation_statistics(collector, size)
    if collector.config.normalize_reward:
        _update_return_scale(buffer, collector, model.get_vec_normalize_env())
    _update_actor_rate(collector)
    collector.update_count = 0
    try:
        with limit_blas_threads():
            while remaining_count := gradient_steps - collector.update_count:
                collector.run_updates(
                    min(remaining_count, _BLOCK_UPDATE_COUNT), size, model._current_progress_remaining
                )
    finally:
        model._n_updates += collector.update_count
    if hasattr(model, "_logger"):
        record_training_metrics(model)


def _check_new_transitions(buffer: Any, collector: ReplayCollector) -> None:
    """Raise ``ValueError`` if a row that no earlier call has checked is not finite, or has an unscaled action."""
    names = *layout.OBSERVATION_ARRAY_NAMES, *layout.FLOAT_ARRAY_NAMES
    arrays = [array for name in names for array in layout.list_arrays(buffer, name) if isinstance(array, np.ndarray)]
    first_row = b"".join(array[0].tobytes() for array in arrays)
    checked_pos, checked_first_row = collector.checked_buffer_state
    # After a reset or a wraparound, any row may be new.
    has_only_appended = first_row == checked_first_row and checked_pos <= buffer.pos
    rows = slice(checked_pos, buffer.pos) if has_only_appended else slice(0, buffer.size())
    for name in names:
        for array in layout.list_arrays(buffer, name):
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array[rows]).all():
                index = rows.start + np.argwhere(~np.isfinite(array[rows]))[0, 0]
                raise ValueError(f"The replay buffer's {name} must be finite, got {array[index]} at index {index}")
    codec, actions = collector.codec, getattr(buffer, "actions", None)
    if isinstance(actions, np.ndarray):
        low, high = ((bound - codec.midpoint) / codec.noise_unit for bound in (codec.low, codec.high))
        is_outside = (actions[rows] < low - _ACTION_TOLERANCE) | (actions[rows] > high + _ACTION_TOLERANCE)
        if is_outside.any():
            index = rows.start + np.argwhere(is_outside)[0, 0]
            raise ValueError(
                f"The replay buffer's actions must be scaled to [-1, 1], got {actions[index]} at index {index}. "
                "Pass model.policy.scale_action(action) to add."
            )
    collector.checked_buffer_state = buffer.pos, first_row


def _update_observation_statistics(collector: ReplayCollector, size: int) -> None:
    """Add sampled observations to the running statistics, until their count equals the number of stored transitions."""
    statistics, replay = collector.statistics, collector.replay
    if statistics.frozen[0] or not len(statistics.columns):
        return
    minibatch_count = math.ceil((size * len(collector.step.obs) - statistics.count[0]) / len(replay.sampled_obs))
    replay.request_minibatches(minibatch_count)
    for _ in range(minibatch_count):
        replay.sample(collector.sampler.generator, collector.transition, collector.config.gamma, size)
        collector.update_statistics_from_minibatch()


def _update_return_scale(buffer: Any, collector: ReplayCollector, vec_normalize: Any) -> None:
    """Add the latest rewards to the return scale, until its count equals the number of stored transitions."""
    scale, n_envs = collector.return_scale, buffer.n_envs
    step_count = int(max(buffer.size() - scale.moments[0] / n_envs, 0))
    if not step_count or not hasattr(buffer, "rewards"):
        return
    rows = np.arange(buffer.pos - step_count, buffer.pos) % buffer.buffer_size
    rewards = buffer.rewards[rows] if vec_normalize is None else vec_normalize.normalize_reward(buffer.rewards[rows])
    running_returns, valid_mask = np.zeros(n_envs), np.ones(n_envs)
    for step_rewards, continues in zip(rewards.astype(np.float64), buffer.dones[rows] == 0, strict=True):
        scale.add_rewards(step_rewards, 0.0, valid_mask, collector.config.gamma, running_returns)
        running_returns *= continues


def _update_actor_rate(collector: ReplayCollector) -> None:
    """Apply the decay that ``settling_steps`` has reached. A warm-up is skipped, since no timestep would end it."""
    counters = collector.actor_step_count, collector.actor_warmup_end_step
    collector.actor_warmup_end_step = 0
    collector.update_lr_decay()
    collector.actor_step_count, collector.actor_warmup_end_step = counters
