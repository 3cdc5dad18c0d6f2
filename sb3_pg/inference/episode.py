"""Recording of the observations, actions and rewards of one episode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg import checks
from sb3_pg.envs.history import HistorySpace
from sb3_pg.envs.spaces import flatten_parts, get_subspaces, join_parts, split_parts
from sb3_pg.inference.controllers import Controller
from sb3_pg.inference.signal_names import get_action_names, get_component_names
from sb3_pg.limits import EVAL_STEP_LIMIT
from sb3_pg.policies.observations import ObservationCodec


@dataclass
class Episode:
    """A recorded episode, with one row per step and one column per signal, in the environment's units.

    It excludes images and the columns that ``History`` adds.
    """

    #: Shape (steps + 1, observation signals). The last row is the final observation.
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    observation_names: list[str]
    action_names: list[str]
    #: Whether recording stopped at ``max_steps``, before the environment terminated or truncated the episode.
    cut: bool = False


def convert_action(space: Any, value: Any) -> Any:
    """Convert a user controller's return value to an action of ``space``. A Box action is clipped to its bounds."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        try:
            part_values = split_parts(space, value)
        except ValueError as error:
            raise ValueError(f"The controller returned a value that is not an action of {space}. {error}") from None
        return join_parts(space, list(map(convert_action, get_subspaces(space).values(), part_values, strict=True)))
    try:
        array = np.asarray(value, np.float64).reshape(space.shape)
    except TypeError, ValueError:
        raise ValueError(f"The controller returned {value!r}, which is not an action of {space}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"The controller returned {value!r}, which is not finite")
    if isinstance(space, spaces.Box):
        array = np.clip(array, space.low, space.high)
        return np.array(array if space.dtype.kind == "f" else np.rint(array), space.dtype)
    action = array.astype(space.dtype)
    if (action != array).any() or not space.contains(action):
        raise ValueError(f"The controller returned {value!r}, which is not an action of {space}")
    return action.item() if isinstance(space, spaces.Discrete) else action


def record_episode(
    act: Callable[[Any], Any], env: gym.Env, seed: int | None = 0, *, max_steps: int = EVAL_STEP_LIMIT
) -> Episode:
    """Run one episode and return its observations, actions and rewards.

    :param act: A function from one observation to an action.
    :param env: A Gymnasium environment. It is reset, and is not closed.
    :param seed: The seed passed to ``env.reset``.
    :param max_steps: The number of steps after which the episode is truncated.
    """
    if not isinstance(env, gym.Env):
        raise ValueError(f"env must be one Gymnasium environment, got {type(env).__name__}")
    max_steps = checks.whole(1)("max_steps", max_steps)
    space = env.observation_space
    raw_layout = ObservationCodec(space.raw if isinstance(space, HistorySpace) else space)
    parts = [part for part in raw_layout.components if not is_image_space(part.space)]

    def extract_signals(observation: Any) -> np.ndarray:
        if isinstance(space, HistorySpace):
            latest_signals = env.get_wrapper_attr("newest_signals")()
            part_values = [latest_signals[part.columns] for part in parts]
        else:
            part_values = [np.ravel(observation if part.key is None else observation[part.key]) for part in parts]
        return np.concatenate([np.zeros(0), *part_values])

    observation = env.reset(seed=seed)[0]
    observations, actions, done = [extract_signals(observation)], [], False
    rewards: list[float] = []
    action_keys = list(get_subspaces(env.action_space))
    while not done and len(rewards) < max_steps:
        action = convert_action(env.action_space, act(observation))
        actions.append(flatten_parts(action, action_keys))
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(extract_signals(observation))
        rewards.append(float(reward))
        done = terminated or truncated
    observation_names = [name for part in parts for name in get_component_names(part)]
    action_names = [name for item in get_subspaces(env.action_space).items() for name in get_action_names(*item)]
    return Episode(
        np.array(observations), np.array(actions), np.array(rewards), observation_names, action_names, not done
    )


def record_controller_episode(
    controller: Controller, env: gym.Env, seed: int, max_steps: int = EVAL_STEP_LIMIT
) -> Episode:
    """Reset ``controller`` and record one episode of it."""
    controller.reset()
    return record_episode(controller.act, env, seed, max_steps=max_steps)
