"""Checks whether a wrapped environment can be stepped in compiled code, and synchronises its wrappers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_pg.envs import CompiledEnv, History

#: Matched by path, because importing the Zoo replaces Gymnasium's TimeLimit class.
_TIME_LIMIT_CLASS_PATHS = ("gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit")
#: Wrappers that validate calls and do not change their results.
_PASSIVE_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
#: The modules that define the methods of the supported wrappers. A method from any other module is a patch.
_KNOWN_MODULE_PREFIXES = ("gymnasium.", "stable_baselines3.", "rl_zoo3.gym_patches", "sb3_pg.envs.")
_NO_LIMIT = 2**62


class NotCompilableError(Exception):
    """Raised if an environment must be stepped through Python. The message gives the reason."""


class _AggregatedRewards(list):
    """Replaces ``Monitor.rewards`` with a one-element list that has the same ``sum`` and ``len``."""

    def __init__(self, episode_return: float, count: int):
        super().__init__([episode_return])
        self.omitted_count = count - 1

    def __len__(self) -> int:
        return super().__len__() + self.omitted_count

    def __reduce__(self) -> tuple[Any, ...]:
        return _AggregatedRewards, (sum(self), len(self))


@dataclass
class WrappedCompiledEnv:
    """A ``CompiledEnv`` and the wrappers that the compiled loop emulates."""

    env: CompiledEnv
    time_limits: list[Any] = field(default_factory=list)
    monitors: list[Monitor] = field(default_factory=list)
    history: History | None = None

    def get_step_limit(self) -> int:
        return min((wrapper._max_episode_steps for wrapper in self.time_limits), default=_NO_LIMIT)

    def get_elapsed_steps(self) -> int:
        return self.time_limits[0]._elapsed_steps if self.time_limits else 0

    def is_ready(self) -> bool:
        """Return whether the environment has been reset. If not, its Python ``step`` raises the usual error."""
        return self.env.state is not None and not any(monitor.needs_reset for monitor in self.monitors)

    def get_episode_progress(self) -> tuple[float, int]:
        """Return the undiscounted return and the length of the current episode."""
        return (sum(self.monitors[0].rewards), len(self.monitors[0].rewards)) if self.monitors else (0.0, 0)

    def sync_state(self, step_count: int, elapsed_steps: int, episode_return: float, length: int) -> None:
        """Update the wrappers after ``step_count`` compiled steps. The other arguments describe the current episode."""
        for wrapper in self.time_limits:
            wrapper._elapsed_steps = elapsed_steps
        for monitor in self.monitors:
            monitor.rewards = _AggregatedRewards(episode_return, length) if length else []
            monitor.total_steps += step_count

    def add_episodes(self, returns: Sequence[float], lengths: Sequence[int], end_times: Any) -> None:
        """Record finished episodes in each ``Monitor`` and its CSV file.

        :param end_times: Shape (n_episodes,). The ``time.time()`` at which each episode ended.
        """
        for monitor in self.monitors:
            seconds = (end_times - monitor.t_start).tolist()
            monitor.episode_returns += returns
            monitor.episode_lengths += lengths
            monitor.episode_times += seconds
            if monitor.results_writer:
                writer = monitor.results_writer
                writer.logger.writerows(map(create_episode_info, returns, lengths, seconds, strict=True))
                writer.file_handler.flush()


def create_episode_info(episode_return: float, length: int, seconds: float) -> dict[str, Any]:
    """Return ``info["episode"]`` in the format of ``Monitor``."""
    return {"r": round(episode_return, 6), "l": length, "t": round(seconds, 6)}


def get_defining_module(function: Any) -> str:
    """Return the name of the module that defines ``function``. ``functools.wraps`` does not affect the result."""
    return getattr(function, "__globals__", {}).get("__name__", "")


@cache
def _is_patch(method: Any) -> bool:
    return not get_defining_module(method).startswith(_KNOWN_MODULE_PREFIXES)


def is_method_patched(instance: Any, method: str) -> bool:
    """Return whether ``method`` was replaced on ``instance`` or on its class."""
    return method in vars(instance) or (hasattr(type(instance), method) and _is_patch(getattr(type(instance), method)))


def _check_methods_unpatched(instance: Any, *methods: str) -> None:
    for name in methods:
        if is_method_patched(instance, name):
            raise NotCompilableError(f"{name} was replaced on its {type(instance).__name__}")


def _unwrap_compiled_env(env: Any) -> WrappedCompiledEnv:
    time_limits: list[Any] = []
    monitors, history = [], None
    while isinstance(env, gym.Wrapper):
        wrapper_class = type(env)
        if f"{wrapper_class.__module__}.{wrapper_class.__name__}" in _TIME_LIMIT_CLASS_PATHS:
            time_limits.append(env)
        elif wrapper_class is Monitor and not (time_limits or env.info_keywords or env.reset_keywords):  # type: ignore[attr-defined]
            monitors.append(env)
        elif wrapper_class is Monitor:
            raise NotCompilableError("its Monitor has info_keywords or reset_keywords, or is inside a TimeLimit")
        elif wrapper_class is History and history is None:
            history = env
        elif wrapper_class not in _PASSIVE_WRAPPERS:
            raise NotCompilableError(f"it is wrapped in {wrapper_class.__name__}")
        _check_methods_unpatched(env, "step", "reset", "action_masks")
        env = env.env
    name = type(env).__name__
    if not isinstance(env, CompiledEnv):
        raise NotCompilableError(f"{name} is not a CompiledEnv")
    for method in ("step", "reset", "action_masks", "compiled_dynamics"):
        if getattr(type(env), method) is not getattr(CompiledEnv, method):
            raise NotCompilableError(f"{name} overrides {method}")
    _check_methods_unpatched(env, "step", "reset")
    if env.render_mode == "human":
        raise NotCompilableError("it has render_mode='human'")
    if not env.compiled_dynamics().is_native:
        raise NotCompilableError(f"{name} has compiles = False, or a method that was replaced")
    return WrappedCompiledEnv(env, time_limits, monitors, history)  # type: ignore[arg-type]


def unwrap_compiled_envs(env: VecEnv) -> list[WrappedCompiledEnv]:
    """Unwrap each sub-environment. Raise ``NotCompilableError`` if one cannot be stepped in compiled code."""
    if type(env) is not DummyVecEnv:
        raise NotCompilableError(f"its VecEnv is {type(env).__name__}, not DummyVecEnv")
    _check_methods_unpatched(env, "step", "step_wait", "step_async", "reset", "env_method")
    if not isinstance(first_env := env.envs[0].unwrapped, CompiledEnv):
        raise NotCompilableError(f"{type(first_env).__name__} is not a CompiledEnv")
    wrapped_envs = [_unwrap_compiled_env(sub_env) for sub_env in env.envs]
    if len({wrapped_env.history and wrapped_env.history.arguments for wrapped_env in wrapped_envs}) > 1:
        raise NotCompilableError("its sub-environments have different History arguments")
    return wrapped_envs
