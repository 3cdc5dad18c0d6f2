"""One ``VecEnv`` adapter for each autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pg.loop.vector_envs.adapter import VectorAdapter
from sb3_pg.loop.vector_envs.attributes import list_vector_wrappers
from sb3_pg.loop.vector_envs.batches import Info, assign_rows, copy_observations, select_rows, split_infos
from sb3_pg.loop.vector_envs.partial_resets import has_known_wrappers, keeps_pending_autoreset, reset_selected_envs

#: The info key that is True if a step only reset the environment. Such a step is not a transition.
RESET_STEP_KEY = "reset_step"


class SameStepAdapter(VectorAdapter):
    """Adapts same-step autoreset, which differs from a ``VecEnv`` only in its info keys."""

    def _begin_next_episodes(self, observations: Any, dones: np.ndarray, infos: list[Info]) -> None:
        for env_index in np.flatnonzero(dones):
            info = infos[env_index]
            if "final_obs" not in info:
                raise ValueError(
                    "Expected info['final_obs'] at the end of an episode with same-step autoreset, got the keys "
                    f"{list(info)}"
                )
            final_obs = copy_observations(info.pop("final_obs"), self.observation_space)
            if "final_info" in info:
                infos[env_index], self.reset_infos[env_index] = dict(info.pop("final_info")), info
                if "episode" in info:  # Added by a vector wrapper.
                    infos[env_index]["episode"] = info.pop("episode")
            infos[env_index]["terminal_observation"] = final_obs


class SuperSuitAdapter(VectorAdapter):
    """Adapts SuperSuit's vector environments, which have one row per agent, same-step resets and SB3's info keys."""

    def _get_single_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.vector_env.observation_space, self.vector_env.action_space

    def _begin_next_episodes(self, observations: Any, dones: np.ndarray, infos: list[Info]) -> None:
        for env_index in np.flatnonzero(dones):
            # An agent that ends before the others has not been reset.
            final_obs = infos[env_index].get("terminal_observation", select_rows(observations, env_index))
            infos[env_index]["terminal_observation"] = copy_observations(final_obs, self.observation_space)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [self.vector_env.render()]


class ResettingAdapter(VectorAdapter):
    """Resets each sub-environment in the step that ends its episode, which pre-empts a next-step autoreset."""

    def __init__(self, vector_env: Any):
        super().__init__(vector_env)
        self._wrappers = list_vector_wrappers(vector_env)
        self._bypasses_wrappers = has_known_wrappers(vector_env)
        has_recorder = any(isinstance(wrapper, RecordEpisodeStatistics) for wrapper in self._wrappers)
        if has_recorder and not self._bypasses_wrappers:
            self._records_episodes = True  # A reset through that wrapper clears its sums for every environment.

    def _begin_next_episodes(self, observations: Any, dones: np.ndarray, infos: list[Info]) -> None:
        if self._bypasses_wrappers:
            initial_obs, reset_infos = reset_selected_envs(self._wrappers, self.vector_env.unwrapped, dones)
        else:
            initial_obs, batched_infos = self.vector_env.reset(options={"reset_mask": dones.copy()})
            reset_infos = split_infos(batched_infos, self.num_envs)
        for env_index in np.flatnonzero(dones):
            infos[env_index]["terminal_observation"] = select_rows(observations, env_index)
            self.reset_infos[env_index] = reset_infos[env_index]
        assign_rows(observations, initial_obs, dones)


class NextStepAdapter(VectorAdapter):
    """Adapts next-step autoreset, where a sub-environment cannot be reset individually.

    If all episodes end together, the adapter takes the reset step immediately. Otherwise the caller takes it, because
    the other environments need actions. For the environment that is reset, it appears as a truncated one-step episode
    with reward 0 and a repeated observation. Its info has ``RESET_STEP_KEY`` and no ``"episode"``.
    """

    def __init__(self, vector_env: Any):
        super().__init__(vector_env)
        #: Shape (num_envs,). True where the next step only resets the environment.
        self._reset_pending = np.zeros(self.num_envs, bool)
        #: The most recently returned observations.
        self._last_obs: Any = None

    def reset(self) -> VecEnvObs:
        self._last_obs = super().reset()
        if not keeps_pending_autoreset(self.vector_env.unwrapped):
            self._reset_pending = np.zeros(self.num_envs, bool)
        return copy_observations(self._last_obs, self.observation_space)

    def step_wait(self) -> VecEnvStepReturn:
        if self._last_obs is None:
            raise RuntimeError("step was called before reset. To continue in mid-episode, pass the model's get_env().")
        reset_mask, self._reset_pending = self._reset_pending, np.zeros(self.num_envs, bool)
        observations, rewards, dones, infos = super().step_wait()
        for env_index in reset_mask.nonzero()[0].tolist():
            del infos[env_index]["TimeLimit.truncated"]
            self.reset_infos[env_index] = infos[env_index]
            infos[env_index] = {RESET_STEP_KEY: True, "TimeLimit.truncated": True}
            infos[env_index]["terminal_observation"] = select_rows(self._last_obs, env_index)
            rewards[env_index], dones[env_index] = 0, True
            self._returns[env_index], self._lengths[env_index] = 0, 0
        self._last_obs = copy_observations(observations, self.observation_space)
        return observations, rewards, dones, infos

    def _begin_next_episodes(self, observations: Any, dones: np.ndarray, infos: list[Info]) -> None:
        for env_index in np.flatnonzero(dones):
            if "final_obs" in infos[env_index] or "final_observation" in infos[env_index]:
                raise ValueError(
                    "The vector environment declares next-step autoreset, but returned a final observation in info. "
                    "Set metadata['autoreset_mode'] to AutoresetMode.SAME_STEP, and return info['final_obs']."
                )
            infos[env_index]["terminal_observation"] = select_rows(observations, env_index)
        if dones.all():
            initial_obs, _, _, _, reset_infos = self.vector_env.step(self._actions)
            self.reset_infos = split_infos(reset_infos, self.num_envs)
            assign_rows(observations, initial_obs, dones)
        else:
            # Repeat the previous observation, because the policy needs an input inside the observation space.
            assign_rows(observations, self._last_obs, dones)
            self._reset_pending = dones.copy()

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name != "action_masks":
            return results
        # The mask of a done environment may be all False. Its next action is ignored, so allow every action.
        reset_pending = self._reset_pending[self._list_indices(indices)]
        return [
            np.ones_like(mask) if is_pending else mask for mask, is_pending in zip(results, reset_pending, strict=True)
        ]
