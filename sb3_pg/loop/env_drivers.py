"""Drivers that step an SB3 ``VecEnv`` from Python for the step loop."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pg.collection.backends.base import EnvBackend, PythonEnvBackend
from sb3_pg.collection.step_data import VecStepData, require_finite
from sb3_pg.loop.action_masks import has_masks, read_masks
from sb3_pg.loop.compiled_wrappers import is_method_patched
from sb3_pg.loop.vector_envs.autoreset import RESET_STEP_KEY
from sb3_pg.policies import Policy

Info = dict[str, Any]
_SCALAR_TYPES = (bool, int, float, str, np.generic)


class _FinalObservationCopier:
    """Copies the final observation, because ``DummyVecEnv`` keeps it across a reset that may overwrite its array."""

    def __init__(self, env: Any):
        self.env = env

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


class VecEnvDriver:
    """Steps any ``VecEnv``, and writes the results to ``step``.

    :param log_episodes: Called with the infos and the dones of each step in which an episode ends.
    """

    def __init__(self, env: VecEnv, policy: Policy, step: VecStepData, log_episodes: Callable[[list[Info], Any], None]):
        self.env, self.step, self.log_episodes = env, step, log_episodes
        self.observations, self.codec = policy.observations, policy.actions
        self.flat_dtype = policy.runtime().flat_dtype
        self._float32_observations: np.ndarray = np.zeros((0, 0), np.float32)
        self.actions = np.zeros(step.actions.shape)
        self.integer_actions = np.zeros(step.actions.shape, np.int64)
        self._read_actions = self.codec.create_batch_reader(self.actions)
        #: The latest observations, unflattened.
        self.last_obs: Any = None
        #: Whether each step must fill ``step_locals`` for a callback.
        self.records_locals = False
        self.step_locals: dict[str, Any] = {}
        step.uses_masks, step.masks[:] = has_masks(env), True

    def create_backend(self) -> EnvBackend:
        """Create the back end through which the step loop calls this driver."""
        return PythonEnvBackend(
            self.step.dtype,
            step=self.step,
            scaling_constants=self.codec.constants,
            rounds_actions=self.codec.rounds,
            actions=self.actions,
            integer_actions=self.integer_actions,
            float32_observations=self._float32_observations,
            call_masks=self.read_masks,
            call_step=self.step_envs,
            call_reset=self.reset_envs,
        )

    def set_observations(self, observations: Any, episode_starts: Any) -> None:
        """Set the observations and the episode start flags of the next step."""
        self.step.obs[:], self.step.episode_starts[:] = (
            require_finite(self.flatten_observations(observations), "an observation"),
            episode_starts,
        )
        self.last_obs = observations

    def reset_envs(self) -> None:
        self.set_observations(self.env.reset(), True)

    def get_last_obs(self) -> Any:
        """Return the unflattened observations of the next step."""
        return self.last_obs

    def read_masks(self) -> None:
        self.step.masks[:] = read_masks(self.env, self.codec.mask_size)

    def run_steps(self, loop: Any, max_steps: int) -> None:
        """Run ``loop`` for at most ``max_steps`` vector steps."""
        base_env = self.env.unwrapped
        if not isinstance(base_env, DummyVecEnv):
            loop.run(max_steps)
            return
        sub_envs = base_env.envs
        base_env.envs = [_FinalObservationCopier(sub_env) for sub_env in sub_envs]  # type: ignore[misc]
        try:
            loop.run(max_steps)
        finally:
            base_env.envs = sub_envs

    def flatten_observations(self, observations: Any) -> np.ndarray:
        """Return a batch of observations as an array of shape (n_envs, observation_size)."""
        try:
            flat_obs = self.observations.flatten(observations, self.flat_dtype)
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"Expected observations in {self.observations.space}: {error}") from error
        if len(flat_obs) != self.env.num_envs:
            raise ValueError(f"Expected {self.env.num_envs} observations, one per environment, got {len(flat_obs)}")
        return flat_obs

    def _validate_per_env_values(self, values: Any, name: str, dtype: Any) -> np.ndarray:
        array, n_envs = np.asarray(values, dtype), self.env.num_envs
        if array.shape not in ((n_envs,), (n_envs, 1)):
            raise ValueError(f"Expected {name} of shape ({n_envs},), got {array.shape}")
        return array.reshape(n_envs)

    def step_envs(self) -> None:
        """Step every environment with ``actions``, and write the results to ``step``."""
        step, actions = self.step, self._read_actions()
        self.last_obs, rewards, dones, infos = self.env.step(actions)
        rewards, dones = (
            self._validate_per_env_values(rewards, "rewards", np.float64),
            self._validate_per_env_values(dones, "dones", bool),
        )
        step.post_reset_obs[:], step.rewards[:], step.dones[:] = (
            self.flatten_observations(self.last_obs),
            rewards,
            dones,
        )
        if True in dones.tolist():
            if len(infos) != len(dones):
                raise ValueError(f"Expected {len(dones)} infos, one per environment, got {len(infos)}")
            for env_index in np.flatnonzero(dones).tolist():
                final_obs = infos[env_index].get("terminal_observation")
                self.end_episode(
                    env_index, final_obs, final_obs is None or not infos[env_index].get("TimeLimit.truncated", False)
                )
                step.valid_mask[env_index] = not infos[env_index].get(RESET_STEP_KEY, False)
            self.log_episodes(infos, dones)
        self.step_locals = {
            "new_obs": self.last_obs,
            "rewards": rewards,
            "dones": dones,
            "infos": infos,
            "actions": actions,
        }

    def end_episode(self, env_index: int, final_obs: Any, terminated: bool) -> None:
        step = self.step
        step.dones[env_index], step.terminated[env_index] = True, terminated
        try:
            step.next_obs[env_index] = (
                step.post_reset_obs[env_index]
                if final_obs is None
                else self.observations.flatten(final_obs, self.flat_dtype)
            )
        except (LookupError, TypeError, ValueError) as error:
            if not terminated:
                raise ValueError(f"Expected terminal_observation in {self.observations.space}: {error}") from error
            step.next_obs[env_index] = step.obs[
                env_index
            ]  # A terminal observation may be outside the space, and is unused.


class DirectDriver(VecEnvDriver):
    """Steps the sub-environments of an unwrapped ``DummyVecEnv`` directly, which avoids its per-step copies."""

    env: DummyVecEnv

    @staticmethod
    def supports_env(env: VecEnv) -> bool:
        is_patched = any(is_method_patched(env, method) for method in ("step", "step_wait", "step_async"))
        is_composite = isinstance(env.observation_space, (spaces.Dict, spaces.Tuple))
        return type(env) is DummyVecEnv and not is_patched and not is_composite

    def __init__(self, env: VecEnv, policy: Policy, step: VecStepData, log_episodes: Callable[[list[Info], Any], None]):
        super().__init__(env, policy, step, log_episodes)
        space, shape = self.observations.space, (env.num_envs, *(self.observations.space.shape or ()))
        #: Whether the observations are written to ``step`` without a conversion in Python.
        self._writes_in_place = self.observations.is_plain_box and space.dtype in (np.float32, np.float64)
        self._obs_buffer = np.empty(shape, space.dtype)
        if self._writes_in_place and space.dtype == np.float32:
            self._float32_observations = self._obs_buffer.reshape(step.post_reset_obs.shape)
        elif self._writes_in_place:
            self._obs_buffer = step.post_reset_obs.reshape(shape)
        # Indexing this array returns a new scalar, so the action needs no copy.
        has_scalar_actions = isinstance(self.codec.space, spaces.Discrete) and self.codec.space.dtype == np.int64
        self._scalar_actions = self.integer_actions.reshape(-1) if has_scalar_actions else None

    def set_observations(self, observations: Any, episode_starts: Any) -> None:
        super().set_observations(observations, episode_starts)
        self._obs_buffer[...] = np.reshape(observations, self._obs_buffer.shape)

    def get_last_obs(self) -> Any:
        return self._obs_buffer.copy()

    def run_steps(self, loop: Any, max_steps: int) -> None:
        loop.run(max_steps)

    def step_envs(self) -> None:
        obs_buffer, rewards, env_index, infos = self._obs_buffer, self.step.rewards, 0, []
        actions = self._scalar_actions if self._scalar_actions is not None else self._read_actions()
        for sub_env in self.env.envs:
            observation, reward, terminated, truncated, info = sub_env.step(actions[env_index])
            try:
                rewards[env_index] = reward
                if not (terminated or truncated):
                    obs_buffer[env_index] = observation
            except (TypeError, ValueError) as error:
                raise self._create_step_error(observation, reward) from error
            if self.records_locals:
                infos.append(self._copy_info(info, observation, terminated, truncated))
            if terminated or truncated:
                self._finish_and_reset_env(env_index, observation, terminated, info)
            env_index += 1
        if not self._writes_in_place:
            self.step.post_reset_obs[:] = self.observations.flatten(obs_buffer, self.flat_dtype)
        if self.records_locals:
            step_arrays = {"new_obs": obs_buffer, "rewards": rewards, "dones": self.step.dones, "actions": actions}
            self.step_locals = {"infos": infos, **{name: array.copy() for name, array in step_arrays.items()}}

    def _create_step_error(self, observation: Any, reward: Any) -> ValueError:
        return ValueError(
            f"Expected step to return an observation in {self.observations.space} and a scalar reward, got "
            f"{observation!r} and {reward!r}"
        )

    @staticmethod
    def _copy_info(info: Info, observation: Any, terminated: bool, truncated: bool) -> Info:
        """Copy ``info`` and add the keys that ``DummyVecEnv`` adds, so that a callback may store it."""
        info = {key: value if isinstance(value, _SCALAR_TYPES) else deepcopy(value) for key, value in info.items()}
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            info["terminal_observation"] = deepcopy(observation)
        return info

    def _finish_and_reset_env(self, env_index: int, final_obs: Any, terminated: bool, info: Info) -> None:
        self.end_episode(env_index, final_obs, terminated)
        self.log_episodes([info], self.step.dones[env_index : env_index + 1])
        self._obs_buffer[env_index], self.env.reset_infos[env_index] = self.env.envs[env_index].reset()


def allows_early_resets(env: VecEnv) -> bool:
    """Return False if a ``Monitor`` has ``allow_early_resets=False``, and True otherwise or if the query fails."""
    base_env = env.unwrapped
    for wrapper in base_env.envs if isinstance(base_env, DummyVecEnv) else ():  # An outer Monitor hides an inner one.
        while isinstance(wrapper, Wrapper):
            if not vars(wrapper).get("allow_early_resets", True):
                return False
            wrapper = wrapper.env
    try:
        return not env.has_attr("allow_early_resets") or all(env.get_attr("allow_early_resets"))
    except Exception:
        return True
