"""The declarations of the options of all algorithms."""

from sb3_pg.settings.actor_critic import ActorCriticSettings
from sb3_pg.settings.dpg import DPGSettings
from sb3_pg.settings.npg import NPGSettings
from sb3_pg.settings.options import AUTO, Around, Between, Rate, changed, get_declared_options, option, rate
from sb3_pg.settings.reinforce import ReinforceSettings
from sb3_pg.settings.shared import Settings, StochasticSettings

__all__ = [
    "AUTO",
    "ActorCriticSettings",
    "Around",
    "Between",
    "DPGSettings",
    "NPGSettings",
    "Rate",
    "ReinforceSettings",
    "Settings",
    "StochasticSettings",
    "changed",
    "get_declared_options",
    "option",
    "rate",
]
