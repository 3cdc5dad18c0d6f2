"""Run a model under its wrappers, and record the episodes in the units of the unwrapped environment."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.compare.execution.evaluation import bind_action_masks
from sb3_pg.compare.execution.experiment import open_evaluation_env
from sb3_pg.compare.records import EVAL_SEED, ExperimentConfig
from sb3_pg.generators import preserve_global_generators, seed_global_generators
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.episode import Episode, record_episode
from sb3_pg.policies import Policy


class ObservationMismatchError(ValueError):
    """The observation shapes of a model and an environment differ."""


@contextmanager
def use_evaluation_seed() -> Iterator[None]:
    """Seed the global random generators with ``EVAL_SEED`` in the block, and restore them afterwards."""
    with preserve_global_generators():
        seed_global_generators(EVAL_SEED)
        yield


def record_model_episodes(
    model: Any, experiment: ExperimentConfig, statistics: bytes | None, episode_count: int
) -> list[Episode]:
    """
    Record the first ``episode_count`` evaluation episodes of a model.

    :param model: An SB3 model or policy
    :param experiment: Specifies the environment and the wrappers that the model was trained with
    :param statistics: A pickled ``VecNormalize``, or None
    """
    policy = getattr(model, "policy", model)
    recorders: list[_FirstEpisodeRecorder] = []

    def attach_recorder(env: gym.Env) -> gym.Env:
        recorders.append(_FirstEpisodeRecorder(env))
        return recorders[-1]

    with use_evaluation_seed(), ExitStack() as stack:
        env = stack.enter_context(open_evaluation_env(experiment, statistics, attach_recorder))
        _check_spaces(policy, env)
        if isinstance(policy, Policy):
            stack.enter_context(patch.object(policy, "rng", np.random.default_rng(EVAL_SEED)))
        return [
            _record_seeded_episode(model, env, recorders[-1], EVAL_SEED + i, bool(experiment.evaluation.deterministic))
            for i in range(episode_count)
        ]


def _check_spaces(policy: Any, env: VecEnv) -> None:
    """Raise ``ValueError`` unless the spaces match. Observation bounds are ignored, as they vary between versions."""
    if _get_shapes(policy.observation_space) != _get_shapes(env.observation_space):
        raise ObservationMismatchError(
            f"the model expects the observation space {policy.observation_space}, got {env.observation_space}"
        )
    if policy.action_space != env.action_space:
        raise ValueError(f"the model expects the action space {policy.action_space}, got {env.action_space}")


def _get_shapes(space: Any) -> Any:
    """Return ``space`` with each ``Box`` replaced by its shape."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _get_shapes(subspace) for key, subspace in space.items()}
    return space.shape if isinstance(space, gym.spaces.Box) else space


def _record_seeded_episode(
    model: Any, env: VecEnv, recorder: _FirstEpisodeRecorder, seed: int, deterministic: bool
) -> Episode:
    """Run one episode from ``seed``, and convert the recorded steps to an episode record."""
    recorder.clear_recording()
    env.seed(seed)
    observation, state, episode_starts = env.reset(), None, np.ones(1, bool)
    masked_model = bind_action_masks(model, env)
    while not recorder.is_done:
        action, state = masked_model.predict(observation, state, episode_starts, deterministic)
        observation, _, episode_starts, _ = env.step(action)
    replay_env = _RecordedEpisodeEnv(recorder)
    return record_episode(replay_env.get_action, replay_env, max_steps=len(recorder.steps))


class _FirstEpisodeRecorder(gym.Wrapper):
    """Record one episode, and ignore the next one, which a ``VecEnv`` starts automatically."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        #: The environment without a ``History`` wrapper that its factory added
        self.base_env: Any = make_raw_env(env)

    def _copy_observation(self, observation: Any) -> Any:
        """Copy ``observation`` without its history and images."""
        observation = observation if self.base_env is self.env else self.base_env.observation(observation)
        return _strip_images(self.base_env.observation_space, observation)

    def clear_recording(self) -> None:
        """Discard the recorded episode."""
        self.first_observation: Any = None
        self.steps: list[tuple[Any, Any, Any]] = []
        self.is_done = False

    def reset(self, **kwargs: Any) -> Any:
        observation, info = super().reset(**kwargs)
        if not self.is_done:
            self.first_observation, self.steps = self._copy_observation(observation), []
        return observation, info

    def step(self, action: Any) -> Any:
        result = observation, reward, terminated, truncated, _ = super().step(action)
        if not self.is_done:
            self.steps.append((deepcopy(action), self._copy_observation(observation), reward))
            self.is_done = terminated or truncated
        return result


def _strip_images(space: gym.Space, observation: Any) -> Any:
    """Copy ``observation``, with None in place of each image."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _strip_images(subspace, observation[key]) for key, subspace in space.items()}
    return None if is_image_space(space) else deepcopy(observation)


class _RecordedEpisodeEnv(gym.Env):
    """An environment that replays a recorded episode. ``get_action`` returns the recorded actions."""

    def __init__(self, recorder: _FirstEpisodeRecorder) -> None:
        self.observation_space, self.action_space = recorder.base_env.observation_space, recorder.action_space
        self.recorder, self.step_index = recorder, 0

    def get_action(self, observation: Any) -> Any:
        return self.recorder.steps[self.step_index][0]

    def reset(self, **kwargs: Any) -> Any:
        return self.recorder.first_observation, {}

    def step(self, action: Any) -> Any:
        _, observation, reward = self.recorder.steps[self.step_index]
        self.step_index += 1
        return observation, reward, self.step_index == len(self.recorder.steps), False, {}
