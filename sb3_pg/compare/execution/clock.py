"""Measure training time, and drive schedules by it under a budget in seconds."""

import contextlib
import copy
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_pg.jit.compiler_lock import CompilerListener, install_compiler_listener
from sb3_pg.settings.schedules import LinearDecay

#: A callable model attribute is treated as a schedule if its name has one of these suffixes.
_SCHEDULE_SUFFIXES = ("_schedule", "_rate", "_coef", "_kl", "clip_range", "clip_range_vf")


class TrainingClock(CompilerListener):
    """Accumulate wall and CPU seconds. The clock pauses inside ``with clock:`` and while Numba compiles."""

    def __init__(self) -> None:
        self.wall_seconds = self.cpu_seconds = 0.0
        self._pause_depth = 1

    def __call__(self) -> float:
        return self.wall_seconds if self._pause_depth else self.wall_seconds + time.perf_counter()

    def __enter__(self) -> None:
        self.on_start(None)

    def __exit__(self, *exc_info: object) -> None:
        self.on_end(None)

    def on_start(self, _: object) -> None:
        """Pause the clock. Pauses can be nested."""
        if self._pause_depth == 0:
            self.wall_seconds, self.cpu_seconds = (
                self.wall_seconds + time.perf_counter(),
                self.cpu_seconds + time.process_time(),
            )
        self._pause_depth += 1

    def on_end(self, _: object) -> None:
        """Resume the clock if this ends the outermost pause."""
        self._pause_depth -= 1
        if self._pause_depth == 0:
            self.wall_seconds, self.cpu_seconds = (
                self.wall_seconds - time.perf_counter(),
                self.cpu_seconds - time.process_time(),
            )

    @contextlib.contextmanager
    def measure_time(self) -> Iterator[None]:
        """Run the clock for the duration of the block."""
        with install_compiler_listener(self):
            self.on_end(None)
            try:
                yield
            finally:
                self.on_start(None)


class _TimedSchedule:
    """A schedule whose progress is read from the clock. It is pickled as the wrapped schedule."""

    def __init__(self, schedule: Schedule, clock: TrainingClock, budget_seconds: float) -> None:
        self.schedule, self.clock, self.budget_seconds = schedule, clock, budget_seconds

    def __call__(self, progress_remaining: float) -> float:
        return self.schedule(max(0.0, 1 - self.clock() / self.budget_seconds))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Schedule]]:
        return copy.copy, (self.schedule,)


@contextlib.contextmanager
def use_timed_schedules(model: BaseAlgorithm, clock: TrainingClock, budget_seconds: float) -> Iterator[None]:
    """Make the schedules of ``model`` read ``clock`` in the block, because the total step count is unknown."""
    names = dict.fromkeys([*inspect.signature(type(model)).parameters, *vars(model)])
    linked_names = getattr(model, "_linked_options", {})  # Rates that copy another rate stay linked to it.
    values = {name: getattr(model, name, None) for name in names if name not in linked_names}
    schedules: dict[str, Any] = {name: value for name, value in values.items() if _is_varying_schedule(name, value)}
    for name, schedule in schedules.items():
        setattr(model, name, _TimedSchedule(schedule, clock, budget_seconds))
    try:
        yield
    finally:
        for name, schedule in schedules.items():
            setattr(model, name, schedule)


def _is_varying_schedule(name: str, value: Any) -> bool:
    """Return whether the attribute ``name`` with ``value`` is a non-constant schedule."""
    if isinstance(value, FloatSchedule):
        return not isinstance(value.value_schedule, ConstantSchedule)
    if isinstance(value, (ConstantSchedule, LinearSchedule, LinearDecay)):
        return not isinstance(value, ConstantSchedule)
    return callable(value) and name.endswith(_SCHEDULE_SUFFIXES)
