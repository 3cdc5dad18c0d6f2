"""Construction of environments that return raw observations, without the columns that ``History`` adds."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_pg.envs.history import HistorySpace
from sb3_pg.inference.history import get_start_values
from sb3_pg.policies.observations import ObservationCodec


class _RawObservationWrapper(gym.ObservationWrapper):
    """Replaces the observation of a ``History`` environment with its latest raw observation."""

    def __init__(self, env: gym.Env, raw_space: spaces.Space):
        super().__init__(env)
        self.observation_space, self.raw_layout = raw_space, ObservationCodec(raw_space)

    def observation(self, observation: Any) -> Any:
        signals = self.env.get_wrapper_attr("newest_signals")()
        return self.raw_layout.unflatten(signals - get_start_values(self.raw_layout))


def make_env(env_id: str, /, **env_kwargs: Any) -> gym.Env:
    """Call ``gym.make``, and convert its errors for an unknown ``env_id`` to ``ValueError``."""
    try:
        return gym.make(env_id, **env_kwargs)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"Cannot make the environment {env_id!r}: {error}") from None


def make_raw_env(env: gym.Env | str) -> gym.Env:
    """Return ``env``, or a new environment with that id, wrapped if necessary so that it returns raw observations."""
    env = make_env(env) if isinstance(env, str) else env
    if not isinstance(env, gym.Env):
        raise ValueError(f"env must be one Gymnasium environment or its id, got {type(env).__name__}")
    space = env.observation_space
    return _RawObservationWrapper(env, space.raw) if isinstance(space, HistorySpace) else env
