"""Linear schedules, which compiled code evaluates without calling Python."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LinearDecay:
    """The Zoo's ``"lin_0.001"``: a function of the progress remaining that falls from ``start`` to 0."""

    start: float

    def __call__(self, progress_remaining: float) -> float:
        return self.start * max(progress_remaining, 0.0)


def get_linear_parameters(schedule: Any) -> tuple[float, float, float] | None:
    """Return the start value, end value and end fraction of a non-negative linear schedule, or None for any other."""
    if type(schedule) is LinearDecay:
        return schedule.start, 0.0, 1.0
    class_path = f"{type(schedule).__module__}.{type(schedule).__name__}"
    if class_path == "stable_baselines3.common.utils.LinearSchedule" and schedule.end >= 0 < schedule.end_fraction:
        return schedule.start, schedule.end, schedule.end_fraction
    return None
