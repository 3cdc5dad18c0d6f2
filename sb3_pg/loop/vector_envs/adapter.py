"""SB3's ``VecEnv`` interface over a Gymnasium vector environment. ``autoreset.py`` implements the reset modes."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pg.loop.vector_envs.attributes import VectorEnvAttributes, is_from_package
from sb3_pg.loop.vector_envs.batches import Info, copy_observations, split_infos


class VectorAdapter(VecEnv):
    """A ``VecEnv`` that steps ``vector_env``, and reports its episodes as ``Monitor`` does."""

    def __init__(self, vector_env: Any):
        self.vector_env = vector_env
        self._attributes = VectorEnvAttributes(vector_env)
        self._is_envpool = is_from_package(vector_env.unwrapped, "envpool")
        super().__init__(vector_env.num_envs, *self._get_single_spaces())
        self.metadata = dict(vector_env.metadata)
        self._records_episodes = not self._is_monitored()
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._start_time = time.time()

    def _get_single_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.vector_env.single_observation_space, self.vector_env.single_action_space

    def _is_monitored(self) -> bool:
        """Return whether an inner ``Monitor`` or ``RecordEpisodeStatistics`` already reports episodes."""
        has_recorder = self.has_attr("_stats_key") and self.get_attr("_stats_key")[0] == "episode"
        return has_recorder or self.has_attr("get_episode_rewards")

    def reset(self) -> VecEnvObs:
        seed, options = self._seeds[0], self._options[0]
        if self._is_envpool and seed == self.vector_env.unwrapped.config["seed"]:
            seed = None  # EnvPool fixes its seed at construction, and warns if reset receives one.
        observations, infos = self.vector_env.reset(seed=seed, options=options or None)
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        self.reset_infos = split_infos(infos, self.num_envs)
        return copy_observations(observations, self.observation_space)

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if isinstance(options, list):
            raise ValueError(f"Expected options to be one dict for all sub-environments, got the list {options!r}")
        super().set_options(options)

    def step_async(self, actions: Any) -> None:
        space = self.action_space
        if isinstance(space, (spaces.Dict, spaces.Tuple)):  # SB3 has one action per row; Gymnasium, one batch per part.
            batch: Any = create_empty_array(space, self.num_envs)
            actions = concatenate(space, actions, batch)
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self.vector_env.step(self._actions)
        observations = copy_observations(observations, self.observation_space)
        rewards = self._validate_per_env_values(rewards, np.float64, "rewards")
        terminated = self._validate_per_env_values(terminated, bool, "terminations")
        dones = terminated | self._validate_per_env_values(truncated, bool, "truncations")
        infos = split_infos(infos, self.num_envs)
        self._returns += rewards
        self._lengths += 1
        done_indices = dones.nonzero()[0].tolist()
        if done_indices:
            self._begin_next_episodes(observations, dones, infos)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for env_index in done_indices:
            infos[env_index]["TimeLimit.truncated"] = not terminated[env_index]
            self._report_episode(env_index, infos[env_index])
        return observations, rewards, dones, infos

    @abstractmethod
    def _begin_next_episodes(self, observations: Any, dones: np.ndarray, infos: list[Info]) -> None:
        """Move the final observation of each done environment to its info, and replace it with the initial one."""

    def _validate_per_env_values(self, values: Any, dtype: type, name: str) -> np.ndarray:
        array: np.ndarray = np.array(values, dtype)
        if array.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise ValueError(
                f"Expected the vector environment to return {name} of shape ({self.num_envs},), got {array.shape}"
            )
        return array.ravel()

    def _report_episode(self, env_index: int, info: Info) -> None:
        if self._records_episodes:
            seconds = time.time() - self._start_time
            info["episode"] = {
                "r": round(self._returns[env_index].item(), 6),
                "l": int(self._lengths[env_index]),
                "t": seconds,
            }
        self._returns[env_index], self._lengths[env_index] = 0, 0

    def close(self) -> None:
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self._is_envpool:
            return list(self.vector_env.unwrapped.render(env_ids=np.arange(self.num_envs)))
        return list(self.vector_env.render())

    def has_attr(self, attr_name: str) -> bool:
        return self._attributes.has_attribute(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._attributes.get_attribute(attr_name, self._list_indices(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._attributes.set_attribute(attr_name, value, self._list_indices(indices))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._attributes.call_method(method_name, self._list_indices(indices), args, kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if wrapper_class is Monitor:  # SB3 uses this query to decide whether infos report episodes.
            return [True for _ in self._list_indices(indices)]
        return self._attributes.is_wrapped(wrapper_class, self._list_indices(indices))

    def _list_indices(self, indices: VecEnvIndices) -> list[int]:
        return list(self._get_indices(indices))
