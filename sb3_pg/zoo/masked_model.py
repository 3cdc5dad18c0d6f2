"""A model wrapper that passes action masks to ``predict``, which the Zoo's loops call without masks."""

from functools import cached_property
from typing import Any

from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.loop.action_masks import has_masks


class ActionMaskedModel:
    """
    A replacement for a model in code that calls only ``predict``.

    :param model: An sb3_pg model
    :param env: The environment that provides the action masks
    """

    def __init__(self, model: Any, env: VecEnv):
        self.model, self.env = model, env

    @cached_property
    def uses_masks(self) -> bool:
        """Whether ``env`` has action masks. Evaluated lazily, because a mask may not exist before the first reset."""
        return has_masks(self.env)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Call ``model.predict`` with the current action masks of ``env``."""
        masks = get_action_masks(self.env) if self.uses_masks else None
        return self.model.predict(*args, action_masks=masks, **kwargs)
