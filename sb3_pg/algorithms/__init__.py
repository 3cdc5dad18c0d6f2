"""The four SB3 algorithm classes, and the base class that turns an update rule into an SB3 algorithm."""

from sb3_pg.algorithms.actor_critic import ActorCritic
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.algorithms.dpg import DPG
from sb3_pg.algorithms.npg import NPG
from sb3_pg.algorithms.reinforce import REINFORCE
from sb3_pg.algorithms.serialization.model_file import load_policy
from sb3_pg.loop.diagnostics import LearningWarning

__all__ = ["DPG", "NPG", "REINFORCE", "ActorCritic", "LearningWarning", "PolicyGradient", "load_policy"]
