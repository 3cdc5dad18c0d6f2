"""Stores unnormalised transitions under ``VecNormalize``, and normalises each minibatch when it is sampled."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_pg.collection.step_data import VecStepData
from sb3_pg.policies.observations import ObservationCodec


def _is_only_frame_stacked(env: Any, wrapper: VecNormalize) -> bool:
    """Return whether ``VecFrameStack`` is the only wrapper outside ``wrapper`` that changes the observation space."""
    while env is not wrapper:
        if env.observation_space != env.venv.observation_space and not isinstance(env, VecFrameStack):
            return False
        env = env.venv
    return True


class NormalizedReplayAdapter:
    """Converts between the normalised observations and rewards of ``VecNormalize`` and the stored raw ones.

    :param minibatch_arrays: The sampled observations, next observations and rewards.
    :param last_raw_obs: A one-element list with the unnormalised observations of the next step.
    """

    def __init__(
        self,
        env: VecEnv,
        codec: ObservationCodec,
        step: VecStepData,
        minibatch_arrays: list[np.ndarray],
        last_raw_obs: list[Any],
    ):
        wrapper = unwrap_vec_normalize(env)
        assert wrapper is not None
        self.wrapper, self.codec, self.step, self.minibatch_arrays, self.last_raw_obs = (
            wrapper,
            codec,
            step,
            minibatch_arrays,
            last_raw_obs,
        )
        self.obs, self.next_obs, self.rewards = step.obs.copy(), step.obs.copy(), step.rewards.copy()
        self.previous_next_obs = np.full_like(step.obs, np.nan)
        #: Whether each column is stored as an integer, which would truncate the rounding error of an inversion.
        self.is_integer = np.concatenate(
            [np.full(part.width, not np.issubdtype(part.space.dtype, np.floating)) for part in codec.components]
        )
        #: If neither flag is set, the normalisation of observations cannot be inverted, and they are stored as is.
        self.has_same_space = wrapper.observation_space == codec.space
        self.is_frame_stacked = not self.has_same_space and not codec.is_image and _is_only_frame_stacked(env, wrapper)

    def unnormalize_step(self) -> None:
        """Write the unnormalised latest step to ``obs``, ``next_obs`` and ``rewards``."""
        wrapper, codec, step = self.wrapper, self.codec, self.step
        self.rewards[:] = wrapper.get_original_reward()
        if self.has_same_space:
            self.obs[:], self.last_raw_obs[0] = (
                codec.flatten(self.last_raw_obs[0], step.obs.dtype),
                wrapper.get_original_obs(),
            )
            self.next_obs[:] = codec.flatten(self.last_raw_obs[0], step.obs.dtype)
            if step.any_done:
                final_obs = codec.flatten(wrapper.unnormalize_obs(codec.unflatten(step.next_obs)), step.obs.dtype)
                self.next_obs[step.dones] = np.where(self.is_integer, final_obs.round(), final_obs)[step.dones]
            return
        mean, std, _ = self._get_stacked_statistics()
        # ``obs`` must equal the previous ``next_obs`` exactly, or an n-step return would be truncated there.
        continues_episode = (step.obs == self.previous_next_obs).all(axis=1, keepdims=True)
        self.obs[:] = np.where(continues_episode, self.next_obs, step.obs * std + mean)
        self.next_obs[:], self.previous_next_obs[:] = step.next_obs * std + mean, step.next_obs

    def normalize_minibatch(self) -> None:
        """Normalise ``minibatch_arrays`` in place with the current statistics."""
        *observation_arrays, rewards = self.minibatch_arrays
        rewards[:] = self.wrapper.normalize_reward(rewards.astype(np.float32))
        if self.has_same_space:
            for obs in observation_arrays:
                obs[:] = self.codec.flatten(self.wrapper.normalize_obs(self.codec.unflatten(obs)), obs.dtype)
            return
        mean, std, clip_limit = self._get_stacked_statistics()
        for obs in observation_arrays:
            obs[:] = np.clip((obs - mean) / std, -clip_limit, clip_limit)

    def _get_stacked_statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean, standard deviation and clip limit, each tiled over frames to shape (observation_size,)."""
        wrapper: Any = self.wrapper
        mean, std, clip_limit = (
            np.zeros(self.codec.width),
            np.ones(self.codec.width),
            np.full(self.codec.width, np.inf),
        )
        for component in self.codec.components if self.is_frame_stacked and wrapper.norm_obs else []:
            moments = (
                wrapper.obs_rms.get(component.key) if isinstance(self.codec.space, spaces.Dict) else wrapper.obs_rms
            )
            if moments is not None:
                frame_counts = np.array(component.shape) // moments.mean.shape
                mean[component.columns] = np.tile(moments.mean, frame_counts).ravel()
                std[component.columns] = np.tile(np.sqrt(moments.var + wrapper.epsilon), frame_counts).ravel()
                clip_limit[component.columns] = wrapper.clip_obs
        return mean, std, clip_limit
