"""Collection of the states that a trained policy visits, in a copy of its environment."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg.analysis.copying import EnvCopyError, copy_first_env
from sb3_pg.inference.controllers import PolicyController
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.history import is_history_layer, is_supported_layer
from sb3_pg.inference.trained_policy import TrainedPolicy

#: Collection stops after the episode that reaches ``_TARGET_STEP_COUNT`` steps, or after ``_MAX_EPISODE_COUNT``.
_TARGET_STEP_COUNT, _MAX_EPISODE_COUNT = 4000, 300
_MAX_EPISODE_LENGTH = 400
#: The environments of these packages are simulations, so creating one from its id has no side effects.
_SIMULATOR_MODULE_PREFIXES = ("gymnasium.envs.", "sb3_pg.envs.")


def recreate_env(trained_policy: TrainedPolicy) -> gym.Env | None:
    """Copy the model's environment, or else create one from its saved description. Return None if neither works."""
    if trained_policy.env is not None:
        try:
            return make_raw_env(copy_first_env(trained_policy.env))
        except EnvCopyError:
            if isinstance(trained_policy.env.unwrapped, DummyVecEnv):
                return None  # It has an uncopyable attribute, which gym.make would not reproduce.
    if not trained_policy.env_layers:
        return None
    *wrappers, base_layer = trained_policy.env_layers
    has_history = trained_policy.history is not None
    if (
        all(is_supported_layer(layer) or (has_history and is_history_layer(layer)) for layer in wrappers)
        and base_layer["name"].startswith(_SIMULATOR_MODULE_PREFIXES)
        and base_layer.get("make", {}).get("id") in gym.registry
    ):
        return gym.make(**base_layer["make"])
    return None


def collect_visited_obs(trained_policy: TrainedPolicy, env: gym.Env) -> np.ndarray:
    """Run the deterministic policy, and return its flat observations, of shape (steps, policy observation size)."""
    controller, visited_obs = PolicyController(trained_policy, env), []
    for seed in range(_MAX_EPISODE_COUNT):
        controller.reset()
        observation = env.reset(seed=seed)[0]
        for _ in range(_MAX_EPISODE_LENGTH):
            observation, _, terminated, truncated, _ = env.step(controller.act(observation))
            visited_obs.append(controller.last_flat_obs)
            if terminated or truncated:
                break
        if len(visited_obs) >= _TARGET_STEP_COUNT:
            break
    return np.array(visited_obs, np.float64)
