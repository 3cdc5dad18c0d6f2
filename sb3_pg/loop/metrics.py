"""Writes a model's training metrics to its SB3 logger."""

import sys
import time
from typing import Any

from stable_baselines3.common.utils import safe_mean


def write_metrics(model: Any) -> None:
    """Record the ``rollout/``, ``time/`` and ``train/`` metrics, and reset those that cover one logging interval."""
    record, collector = model.logger.record, model.collector
    elapsed_seconds = max((time.time_ns() - model.start_time) / 1e9, sys.float_info.epsilon)
    if model.ep_info_buffer:
        record("rollout/ep_rew_mean", safe_mean([info["r"] for info in model.ep_info_buffer]))
        record("rollout/ep_len_mean", safe_mean([info["l"] for info in model.ep_info_buffer]))
    if model.ep_success_buffer:
        record("rollout/success_rate", safe_mean(list(model.ep_success_buffer)))
    reward_count, reward_sum = collector.step.reward_moments
    if reward_count:
        record("rollout/reward_per_step", reward_sum / reward_count)
        collector.step.reward_moments[:] = 0
    record("time/episodes", model._episode_num, exclude="tensorboard")
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / elapsed_seconds))
    record("time/time_elapsed", int(elapsed_seconds), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    record_training_metrics(model)
    model.logger.dump(step=model.num_timesteps)


def record_training_metrics(model: Any) -> None:
    """Record the ``train/`` metrics, and reset those that cover one logging interval."""
    record, collector = model.logger.record, model.collector
    learning_rate = model.lr_schedule(model._current_progress_remaining)
    metrics = {"n_updates": model._n_updates, "learning_rate": learning_rate, **collector.collect_metrics()}
    for name, value in metrics.items():
        record(f"train/{name}", value if isinstance(value, int) else float(value))
