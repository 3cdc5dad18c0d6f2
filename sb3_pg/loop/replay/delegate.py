"""Calls ``add`` and ``sample`` of a custom replay buffer on behalf of the compiled collector."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg.generators import redirect_global_generator
from sb3_pg.loop.replay import layout
from sb3_pg.policies.observations import ObservationCodec

#: The maximum number of observation values that one call of ``sample`` returns, unless one minibatch has more.
_MAX_SAMPLED_VALUES = 2**20


class BufferDelegate:
    """The Python side of a ``DelegatingStorage``.

    :param latest_step: A stock buffer of one step, which the storage writes before it calls ``add_step``.
    :param storage_fields: The fields of the storage that do not depend on the buffer.
    :param vec_normalize: The ``env`` argument of ``sample``.
    :param rng: The generator that replaces NumPy's global one during ``sample``.
    """

    def __init__(
        self,
        buffer: Any,
        latest_step: Any,
        codec: ObservationCodec,
        storage_fields: dict[str, Any],
        vec_normalize: VecNormalize | None,
        rng: np.random.Generator,
    ):
        self.buffer, self.latest_step, self.codec = buffer, latest_step, codec
        self.vec_normalize, self.rng, self.source_envs = vec_normalize, rng, storage_fields["source_envs"]
        self.batch_size = len(storage_fields["sampled_obs"])
        self.fill_state, self.minibatch_counts = np.zeros((2, 2), np.int64)
        actions, (dones, discounts) = np.zeros((self.batch_size, buffer.action_dim)), np.zeros((2, self.batch_size))
        #: The arrays of the storage that receive each field of SB3's samples.
        self._outputs = {
            "observations": storage_fields["sampled_obs"],
            "next_observations": storage_fields["sampled_next_obs"],
            "actions": actions,
            "rewards": storage_fields["sampled_rewards"][:, 0],
            "dones": dones,
            "discounts": discounts,
        }
        #: For each entry of ``_outputs``, an array of shape (batch_size, minibatches, ...).
        self._samples: dict[str, np.ndarray] = {}
        #: Returns the callback locals of the latest step. It is set only while the environments are stepped.
        self.get_step_locals: Callable[[], dict[str, Any]] = dict

    def get_storage_fields(self) -> dict[str, Any]:
        """Return the fields that ``DelegatingStorage`` adds to ``ReplayStorage``."""
        return {
            "call_add": self.add_step,
            "call_sample": self.write_minibatch,
            "fill_state": self.fill_state,
            "minibatch_counts": self.minibatch_counts,
            **{f"sampled_{name}": self._outputs[name] for name in ("actions", "dones", "discounts")},
        }

    def awaits_episode_end(self) -> bool:
        """Return whether the buffer is a ``HerReplayBuffer`` without a finished episode, which it cannot sample."""
        buffer = self.buffer
        if not isinstance(buffer, HerReplayBuffer):
            return False
        # This runs at every step, so two rows that are rarely both unfinished are tried before the whole array.
        lengths, size = buffer.ep_length, buffer.size()
        return not (lengths[0, 0] or lengths[size // 2, 0] or lengths[:size].any())

    def update_fill_state(self) -> None:
        """Write the buffer's size to ``fill_state``."""
        self.fill_state[:] = (0, False) if self.awaits_episode_end() else (self.buffer.size(), self.buffer.full)

    def add_step(self) -> None:
        """Pass ``latest_step`` to the buffer's ``add``, with the arguments that SB3's algorithms pass."""
        step, infos = self.latest_step, self.get_step_locals()["infos"]
        dones = step.dones[0] != 0
        if True in dones.tolist():
            infos = [
                {**infos[source], "TimeLimit.truncated": bool(step.timeouts[0, env])}
                for env, source in enumerate(self.source_envs)
            ]
        obs, next_obs = self._copy_observations(step.observations), self._copy_observations(step.next_observations)
        actions = step.actions[0].reshape(step.n_envs, *step.action_space.shape).copy()
        self.buffer.add(obs, next_obs, actions, step.rewards[0].copy(), dones, infos)
        self.update_fill_state()

    def _copy_observations(self, arrays: Any) -> Any:
        space = self.latest_step.observation_space
        if isinstance(arrays, dict):
            return {key: array.reshape(-1, *space[key].shape).copy() for key, array in arrays.items()}
        return arrays.reshape(-1, *space.shape).copy()

    def truncate_episodes(self) -> None:
        """End the unfinished episodes in the buffer, whose next step would otherwise appear to continue them."""
        buffer = self.buffer
        if isinstance(buffer, HerReplayBuffer):
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                buffer.truncate_last_trajectory()
        elif buffer.size() and hasattr(buffer, "timeouts"):
            is_unfinished = buffer.dones[buffer.pos - 1] == 0
            buffer.dones[buffer.pos - 1, is_unfinished] = 1
            buffer.timeouts[buffer.pos - 1, is_unfinished] = buffer.handle_timeout_termination

    def write_minibatch(self) -> None:
        """Write the next requested minibatch to the storage, and call the buffer's ``sample`` if none is left."""
        requested_count, sampled_count = self.minibatch_counts.tolist()
        if not sampled_count:
            sampled_count = min(requested_count, max(_MAX_SAMPLED_VALUES // self._outputs["observations"].size, 1))
            self._sample_minibatches(sampled_count)
        for name, output in self._outputs.items():
            output[:] = self._samples[name][:, -sampled_count]
        self.minibatch_counts[:] = requested_count - 1, sampled_count - 1

    def _sample_minibatches(self, count: int) -> None:
        """Sample ``count`` minibatches in one call. They are interleaved, because HER returns its real rows first."""
        row_count = count * self.batch_size
        with redirect_global_generator(self.rng):
            samples = self.buffer.sample(row_count, env=self.vec_normalize)
        for name, output in self._outputs.items():
            value = getattr(samples, name, None)
            try:
                if name in layout.OBSERVATION_ARRAY_NAMES:
                    array = self._flatten_observations(value)
                else:
                    array = np.full(row_count, np.nan) if name == "discounts" and value is None else _to_array(value)
                self._samples[name] = array.reshape(self.batch_size, count, *output.shape[1:])
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(
                    f"Expected {type(self.buffer).__name__}.sample({row_count}) to return ReplayBufferSamples whose "
                    f"field {name} has {row_count} rows of size {output[0].size}: {error}"
                ) from error

    def _flatten_observations(self, observations: Any) -> np.ndarray:
        """Return flat rows. Unlike ``codec.flatten``, this accepts values that an augmentation moved off the space."""
        columns = []
        for part, tensor in zip(self.codec.components, layout.split_components(self.codec, observations), strict=True):
            array = _to_array(tensor).reshape(-1, part.width)
            columns.append(array if part.start is None else array - part.start)
        return np.concatenate(columns, axis=1)


def _to_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, th.Tensor) else np.asarray(value, np.float64)
