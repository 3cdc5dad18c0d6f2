"""The classical policy gradients as Stable-Baselines3 algorithms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_pg import envs

if TYPE_CHECKING:
    from sb3_pg.algorithms import DPG, NPG, REINFORCE, ActorCritic, LearningWarning
    from sb3_pg.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy

__version__ = "0.2.0"
__all__ = [
    "DPG",
    "NPG",
    "REINFORCE",
    "ActorCritic",
    "CnnPolicy",
    "LearningWarning",
    "LinearPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "envs",
]


def __getattr__(name: str) -> Any:
    # The imports are lazy because importing torch takes seconds, which would delay `sb3-pg --help`.
    if name not in __all__:
        raise AttributeError(f"module 'sb3_pg' has no attribute {name!r}")
    return getattr(import_module("sb3_pg.policies" if name.endswith("Policy") else "sb3_pg.algorithms"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
