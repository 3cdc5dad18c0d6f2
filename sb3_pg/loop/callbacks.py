"""Computes how many steps a callback can skip, so that a periodic callback adds no cost between its events.

An SB3 callback is identified by its methods, so a subclass that overrides one of them is called at every step. A custom
callback can define ``idle_steps()``, which returns how many of the next ``on_step`` calls have no effect.
"""

import math
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback

from sb3_pg.loop.compiled_wrappers import get_defining_module

#: Takes a callback and ``n_envs``, and returns the number of vector steps that the callback can skip.
type _IdleStepCounter = Callable[[Any, int], float]

_SB3_MODULE = "stable_baselines3.common.callbacks"
_EVENT_METHODS = (
    *("on_step", "on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end"),
    *("update_locals", "update_child_locals"),
)
_METHODS = (*_EVENT_METHODS, "_on_step")
_get_methods = attrgetter(*_METHODS)
#: The maximum number of timesteps between updates of the progress bar.
_PROGRESS_BAR_INTERVAL = 2000


def _create_periodic_counter(frequency_attribute: str) -> _IdleStepCounter:
    def count_periodic_idle_steps(callback: Any, n_envs: int) -> float:
        period = getattr(callback, frequency_attribute)
        if period == math.inf or (period <= 0 and frequency_attribute == "eval_freq"):  # Disabled.
            return math.inf
        return period - 1 - callback.n_calls % period if period > 0 and period == int(period) else 0

    return count_periodic_idle_steps


def _count_steps_before(target_count: float, n_envs: int) -> float:
    """Count the vector steps before the one that reaches ``target_count``, at ``n_envs`` units per step."""
    return math.inf if target_count == math.inf else math.ceil(target_count / n_envs) - 1


def _count_steps_to_trigger(callback: Any, n_envs: int) -> float:
    return _count_steps_before(callback.last_time_trigger + callback.n_steps - callback.model.num_timesteps, n_envs)


def _count_steps_to_max_episodes(callback: Any, n_envs: int) -> float:
    """Count the vector steps that cannot reach the limit, given that each ends at most ``n_envs`` episodes."""
    return _count_steps_before(callback._total_max_episodes - callback.n_episodes, n_envs)


def _list_descendants(callback: Any) -> list[Any]:
    """List the callbacks of a ``CallbackList`` recursively."""
    children = callback.callbacks if isinstance(callback, CallbackList) else []
    return [descendant for child in children for descendant in (child, *_list_descendants(child))]


def _count_list_idle_steps(callback_list: Any, n_envs: int) -> float:
    minimum = min((count_idle_steps(callback, n_envs) for callback in callback_list.callbacks), default=math.inf)
    return 0 if minimum and _has_duplicates(callback_list) else minimum


def _has_duplicates(callback_list: Any) -> bool:
    """Return whether a callback is listed twice, in which case its ``n_calls`` advances twice per step."""
    descendants = _list_descendants(callback_list)
    return len(set(map(id, descendants))) < len(descendants)


#: Maps the import path of an ``_on_step`` function to its counter.
_IDLE_STEP_COUNTERS: dict[str, _IdleStepCounter] = {
    f"{_SB3_MODULE}.EvalCallback._on_step": _create_periodic_counter("eval_freq"),
    f"{_SB3_MODULE}.CheckpointCallback._on_step": _create_periodic_counter("save_freq"),
    f"{_SB3_MODULE}.EveryNTimesteps._on_step": _count_steps_to_trigger,
    f"{_SB3_MODULE}.StopTrainingOnMaxEpisodes._on_step": _count_steps_to_max_episodes,
    f"{_SB3_MODULE}.ProgressBarCallback._on_step": lambda callback, n_envs: max(_PROGRESS_BAR_INTERVAL // n_envs, 1),
    f"{_SB3_MODULE}.ConvertCallback._on_step": lambda callback, n_envs: math.inf if callback.callback is None else 0,
    f"{_SB3_MODULE}.CallbackList._on_step": _count_list_idle_steps,
    "sb3_contrib.common.maskable.callbacks.MaskableEvalCallback._on_step": _create_periodic_counter("eval_freq"),
    "rl_zoo3.callbacks.TrialEvalCallback._on_step": _create_periodic_counter("eval_freq"),
    "rl_zoo3.callbacks.SaveVecNormalizeCallback._on_step": _create_periodic_counter("save_freq"),
}


def _get_on_step_path(callback_class: Any) -> str:
    return f"{get_defining_module(callback_class._on_step)}.{getattr(callback_class._on_step, '__qualname__', '')}"


@cache
def _find_class_counter(callback_class: Any, methods: tuple[Any, ...]) -> _IdleStepCounter | None:
    """Return the counter of a callback class, or None if it must be called at every step.

    :param methods: The class's current ``_METHODS``. They are part of the cache key, because a class may be patched.
    """
    if hasattr(callback_class, "idle_steps"):
        defining_class = next(base for base in callback_class.__mro__ if "idle_steps" in vars(base))
        is_overridden = any(
            getattr(defining_class, name, None) is not getattr(callback_class, name) for name in _METHODS
        )
        return None if is_overridden else lambda callback, n_envs: callback.idle_steps()
    has_sb3_methods = all(get_defining_module(getattr(callback_class, name)) == _SB3_MODULE for name in _EVENT_METHODS)
    return _IDLE_STEP_COUNTERS.get(_get_on_step_path(callback_class)) if has_sb3_methods else None


def _find_counter(callback: Any) -> _IdleStepCounter | None:
    callback_class = callback.__class__
    if not (issubclass(callback_class, BaseCallback) and vars(callback).keys().isdisjoint(_METHODS)):
        return None
    return _find_class_counter(callback_class, _get_methods(callback_class))


def count_idle_steps(callback: Any, n_envs: int) -> float:
    """Return how many of the next vector steps ``callback`` can skip."""
    counter = _find_counter(callback)
    return 0 if counter is None else max(counter(callback, n_envs), 0)


def can_skip_steps(callback: Any) -> bool:
    """Return whether ``callback`` can ever skip a step."""
    if isinstance(callback, ConvertCallback) and callback.callback is not None:
        return False
    children = callback.callbacks if isinstance(callback, CallbackList) else []
    return _find_counter(callback) is not None and not _has_duplicates(callback) and all(map(can_skip_steps, children))


def skip_steps(callback: Any, step_count: int, n_envs: int, episode_count: int) -> None:
    """Advance the counters of ``callback`` over ``step_count`` vector steps, which ended ``episode_count`` episodes."""
    callback.n_calls += step_count
    callback.num_timesteps = callback.model.num_timesteps
    class_name = _get_on_step_path(type(callback)).removeprefix(f"{_SB3_MODULE}.").removesuffix("._on_step")
    if class_name == "StopTrainingOnMaxEpisodes":
        callback.n_episodes += episode_count
    elif class_name == "ProgressBarCallback":
        callback.pbar.update(step_count * n_envs)
    elif isinstance(callback, CallbackList):
        for child in callback.callbacks:
            skip_steps(child, step_count, n_envs, episode_count)
