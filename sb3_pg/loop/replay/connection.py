"""Connects a replay collector to a buffer: directly to the arrays of a stock buffer, or else through a delegate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.collection.replay_storage import DelegatingStorage, ReplayStorage
from sb3_pg.collection.replay_tables import create_replay_table
from sb3_pg.loop.env_stepper import EnvStepper
from sb3_pg.loop.replay import layout
from sb3_pg.loop.replay.construction import create_stock_buffer
from sb3_pg.loop.replay.delegate import BufferDelegate
from sb3_pg.loop.replay.normalization import NormalizedReplayAdapter
from sb3_pg.policies import Policy


def get_buffer_dependencies(buffer: ReplayBuffer | None) -> list[Any]:
    """Return the objects that a connection to ``buffer`` depends on. Replacing one makes the connection stale."""
    if buffer is None or not layout.is_stock_buffer(buffer):
        return [buffer]
    array_names = *layout.OBSERVATION_ARRAY_NAMES, *layout.FLOAT_ARRAY_NAMES
    arrays = [array for name in array_names for array in layout.list_arrays(buffer, name)]
    return [buffer, buffer.handle_timeout_termination, *arrays]


def connect_replay_buffer(collector: ReplayCollector, buffer: ReplayBuffer, policy: Policy, env: VecEnv | None) -> None:
    """Make ``collector`` store into ``buffer``, and sample from it."""
    fields, vec_normalize = dict(collector.storage_fields), None if env is None else unwrap_vec_normalize(env)
    if env is not None and vec_normalize is not None:
        minibatch_arrays = [fields[name] for name in ("sampled_obs", "sampled_next_obs", "sampled_rewards")]
        adapter = NormalizedReplayAdapter(env, policy.observations, collector.step, minibatch_arrays, collector.raw_obs)
        fields.update(step_obs=adapter.obs, step_next_obs=adapter.next_obs, step_rewards=adapter.rewards)
        fields.update(unnormalize=adapter.unnormalize_step, normalize=adapter.normalize_minibatch)
        if not adapter.has_same_space:  # The buffer's sample method could not normalise its observations.
            vec_normalize = None
    if layout.is_stock_buffer(buffer):
        collector.replay = ReplayStorage(collector.dtype, **fields | _get_array_fields(buffer, collector))
        return
    if vec_normalize is not None:
        del fields["normalize"]
    latest_step, rng = create_stock_buffer(policy, buffer.n_envs, buffer.n_envs), collector.sampler.generator.rng
    collector.delegate = BufferDelegate(buffer, latest_step, policy.observations, fields, vec_normalize, rng)
    fields.update(_get_array_fields(latest_step, collector), **collector.delegate.get_storage_fields())
    collector.replay = DelegatingStorage(collector.dtype, **fields, may_alter_samples=True)


def _get_array_fields(buffer: ReplayBuffer, collector: ReplayCollector) -> dict[str, Any]:
    """Return the fields of a ``ReplayStorage`` that are views of a stock buffer's arrays."""
    codec, row_count = collector.observations, buffer.buffer_size * buffer.n_envs
    fields = {name: getattr(buffer, name) for name in layout.FLOAT_ARRAY_NAMES}
    fields.update(actions=buffer.actions.reshape(row_count, -1), handles_timeouts=buffer.handle_timeout_termination)
    for name in layout.OBSERVATION_ARRAY_NAMES:
        arrays = [array.reshape(row_count, -1) for array in layout.split_components(codec, getattr(buffer, name))]
        fields[name] = create_replay_table(arrays, [part.start for part in codec.components], collector.dtype)
    return fields


def read_buffer_state(buffer: ReplayBuffer, collector: ReplayCollector) -> None:
    """Copy the size of ``buffer``, which Python code may have changed, to ``collector``."""
    if collector.delegate is not None:
        collector.delegate.update_fill_state()
    elif 0 <= buffer.pos < buffer.buffer_size:
        collector.replay.pos, collector.replay.full = buffer.pos, buffer.full
    else:
        raise ValueError(f"The replay buffer's pos must be in [0, {buffer.buffer_size}), got {buffer.pos}")


@contextmanager
def sync_replay_buffer(model: Any, stepper: EnvStepper) -> Iterator[None]:
    """Let the stepper's collector add to ``model.replay_buffer`` during the body, and reset its ``update_count``."""
    buffer, collector = model.replay_buffer, stepper.collector
    assert isinstance(collector, ReplayCollector)
    read_buffer_state(buffer, collector)
    collector.raw_obs[0], collector.update_count, delegate = model._last_original_obs, 0, collector.delegate
    if delegate is not None:
        delegate.get_step_locals = stepper.get_step_locals
    try:
        yield
    finally:
        model._last_original_obs = collector.raw_obs[0]
        if delegate is None:
            buffer.pos, buffer.full = collector.replay.pos, collector.replay.full
        else:
            delegate.get_step_locals = dict  # The stepper refers to the model, so this removes a reference cycle.
