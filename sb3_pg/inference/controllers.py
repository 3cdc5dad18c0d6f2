"""Adapters that give functions, stateful objects and trained policies one interface: ``reset`` and ``act``."""

import os
import runpy
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.envs.spaces import flatten_parts, get_subspaces, has_discrete_part
from sb3_pg.inference.history import get_start_values
from sb3_pg.inference.loading import load_trained_policy
from sb3_pg.inference.trained_policy import TrainedPolicy


class Controller(Protocol):
    """Maps raw observations to actions. ``reset`` and ``act`` are the documented interface of user controllers."""

    def reset(self) -> None:
        """Clear the state of the previous episode."""

    def act(self, observation: Any) -> Any:
        """Return the action for one raw observation."""


class FunctionController:
    """Adapts a stateless function of one observation."""

    def __init__(self, action_function: Callable[[Any], Any]):
        self.action_function = action_function

    def reset(self) -> None:
        pass

    def act(self, observation: Any) -> Any:
        return self.action_function(observation)


class StatefulController:
    """Adapts a stateful object.

    :param get_instance: Returns the object for the next episode. Its ``reset`` method is called if it has one.
    """

    def __init__(self, get_instance: Callable[[], Any]):
        self.get_instance = get_instance

    def reset(self) -> None:
        instance = self.get_instance()
        if hasattr(instance, "reset"):
            instance.reset()
        self.action_function = getattr(instance, "act", instance)

    def act(self, observation: Any) -> Any:
        return self.action_function(observation)


class PolicyController:
    """Adapts a trained policy, and maintains its observation history.

    :param env: The source of action masks, if it has an ``action_masks`` method.
    :param sampling_seed: Seeds the sampling of actions. If None, actions are deterministic.
    """

    def __init__(self, trained_policy: TrainedPolicy, env: gym.Env, sampling_seed: int | None = None):
        action_space, history = trained_policy.policy.action_space, trained_policy.history
        if env.action_space != action_space:
            raise ValueError(f"env must have the model's action space {action_space}, got {env.action_space}")
        self.trained_policy = trained_policy
        # The second seed word makes the stream independent of an environment that has the same seed.
        self.rng = None if sampling_seed is None else np.random.default_rng([sampling_seed, 1])
        self.last_action: np.ndarray | None = None
        self._action_keys = list(get_subspaces(action_space))
        is_masked = has_discrete_part(action_space) and env.has_wrapper_attr("action_masks")
        self.get_action_masks = env.get_wrapper_attr("action_masks") if is_masked else lambda: None
        self.history_state = np.zeros(0) if history is None else history.tables.initial_state.copy()
        #: The flat observation, including history, of the latest call to ``act``.
        self.last_flat_obs = np.zeros(0)

    def reset(self) -> None:
        self.last_action = None

    def act(self, observation: Any) -> Any:
        raw_layout, history = self.trained_policy.raw_layout, self.trained_policy.history
        flat_obs = raw_layout.parse_observation(observation, np.dtype(np.float64))[0][0]
        if history is not None:
            signals = flat_obs + get_start_values(raw_layout)
            flat_obs = history.tables.update_state(self.history_state, signals, self.last_action).copy()
        self.last_flat_obs = flat_obs
        action = self._select_action(flat_obs[None])
        self.last_action = flatten_parts(action, self._action_keys)
        return action

    def _select_action(self, flat_obs: np.ndarray) -> Any:
        if self.rng is None:
            return self.trained_policy.predict_actions(flat_obs, self.get_action_masks())[0]
        policy = self.trained_policy.policy
        original_rng, policy.rng = policy.rng, self.rng
        try:
            return self.trained_policy.predict_actions(flat_obs, self.get_action_masks(), deterministic=False)[0]
        finally:
            policy.rng = original_rng


def wrap_user_controller(controller: Any) -> Controller:
    """Adapt a function of one observation, or a class or an object with ``act``, so that episodes share no state."""
    if not (callable(controller) or callable(getattr(controller, "act", None))):
        raise ValueError(
            f"controller must be a function of one observation or have an act method, got {type(controller).__name__}"
        )
    if isinstance(controller, type):
        return StatefulController(controller)
    if hasattr(controller, "reset"):
        # Unlike a closure, a partial object passes its argument to deepcopy, which warm_start relies on.
        return StatefulController(partial(_return_argument, controller))
    if hasattr(controller, "act"):
        return StatefulController(partial(_copy_controller, controller))
    return FunctionController(controller)


def _return_argument(controller: Any) -> Any:
    return controller


def _copy_controller(controller: Any) -> Any:
    try:
        return deepcopy(controller)
    except TypeError as error:
        raise ValueError(
            f"controller must be copyable, but deepcopy of {type(controller).__name__} failed ({error}). "
            "Add a reset method to it"
        ) from None


def load_python_object(path: str, name: str = "") -> Any:
    """Run the Python file ``path`` and return its global ``name``; by default, ``Controller`` or else ``act``."""
    namespace = runpy.run_path(path)
    candidate_names = [name] if name else ["Controller", "act"]
    for candidate_name in candidate_names:
        if candidate_name in namespace:
            return namespace[candidate_name]
    raise ValueError(f"{path} does not define {' or '.join(candidate_names)}")


def make_controller(source: Any, env: gym.Env, sampling_seed: int | None = None) -> Controller:
    """Adapt a model, the path of a saved or exported model, or any argument of ``wrap_user_controller``.

    :param sampling_seed: Seeds the sampling of a model's actions. If None, they are deterministic.
    """
    if isinstance(source, (str, os.PathLike)) and str(source).endswith(".py"):
        if sampling_seed is not None:
            raise ValueError(f"deterministic=False needs a model, but {source} contains only a deterministic policy")
        source = load_python_object(str(source))
    elif isinstance(source, (PolicyGradient, str, os.PathLike)):
        source = load_trained_policy(source)
    if isinstance(source, TrainedPolicy):
        return PolicyController(source, env, sampling_seed)
    return wrap_user_controller(source)
