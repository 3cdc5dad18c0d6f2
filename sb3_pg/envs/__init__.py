"""Compiled reference problems and ports of Gymnasium's environments. Importing this package registers them."""

from typing import Any

import gymnasium as gym

from sb3_pg.envs.classic_control.acrobot import AcrobotEnv
from sb3_pg.envs.classic_control.cart_pole import CartPoleEnv
from sb3_pg.envs.classic_control.mountain_car import MountainCarContinuousEnv, MountainCarEnv
from sb3_pg.envs.classic_control.pendulum import PendulumEnv
from sb3_pg.envs.compiled import CompiledEnv
from sb3_pg.envs.history import History
from sb3_pg.envs.reference.bandit import QuadraticBanditEnv
from sb3_pg.envs.reference.finite_mdp import AccessControlEnv, FiniteMDPEnv, RandomMDPEnv, ShortCorridorEnv
from sb3_pg.envs.reference.lqr import LQREnv
from sb3_pg.envs.reference.puddle_world import PuddleWorldEnv
from sb3_pg.envs.reference.reach import ReachEnv
from sb3_pg.envs.reference.toy_text import from_toy_text

__all__ = [
    "AccessControlEnv",
    "CompiledEnv",
    "FiniteMDPEnv",
    "History",
    "LQREnv",
    "PuddleWorldEnv",
    "QuadraticBanditEnv",
    "RandomMDPEnv",
    "ReachEnv",
    "ShortCorridorEnv",
    "from_toy_text",
]

_REFERENCE_ENVS: dict[str, tuple[type[gym.Env], int | None]] = {  # name: (class, time limit)
    "AccessControl": (AccessControlEnv, None),
    "LQR": (LQREnv, 50),
    "PuddleWorld": (PuddleWorldEnv, 5000),
    "QuadraticBandit": (QuadraticBanditEnv, None),
    "RandomMDP": (RandomMDPEnv, None),
    "Reach": (ReachEnv, 50),
    "ShortCorridor": (ShortCorridorEnv, 1000),
}
_CLASSIC_CONTROL_ENVS = (AcrobotEnv, CartPoleEnv, MountainCarEnv, MountainCarContinuousEnv, PendulumEnv)
#: Maps the id of each compiled port to the id of Gymnasium's original.
GYMNASIUM_IDS = {f"sb3_pg/{env_class.gymnasium_id}": env_class.gymnasium_id for env_class in _CLASSIC_CONTROL_ENVS}


def _make(problem: str, render_mode: str | None = None, **kwargs: Any) -> gym.Env:
    """Create the reference environment named ``problem``.

    ``render_mode`` is ignored: SB3 always passes one, and Gymnasium would warn that it is not supported.
    """
    return _REFERENCE_ENVS[problem][0](**kwargs)


for _name, (_, _time_limit) in _REFERENCE_ENVS.items():
    gym.register(f"sb3_pg/{_name}-v0", "sb3_pg.envs:_make", max_episode_steps=_time_limit, kwargs={"problem": _name})

for _env_class in _CLASSIC_CONTROL_ENVS:
    _spec = gym.spec(_env_class.gymnasium_id)
    gym.register(
        f"sb3_pg/{_spec.id}",
        f"{_env_class.__module__}:{_env_class.__name__}",
        max_episode_steps=_spec.max_episode_steps,
        reward_threshold=_spec.reward_threshold,
    )
