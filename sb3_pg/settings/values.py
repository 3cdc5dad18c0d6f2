"""The hyperparameters that a rule receives: scalars, with each schedule evaluated at the current progress."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, get_type_hints

import numpy as np

from sb3_pg.jit import Callback, Floats, Indices, Record, Table, compute_once, kernel
from sb3_pg.jit.records import noop
from sb3_pg.settings.options import get_declared_options
from sb3_pg.settings.schedules import get_linear_parameters

#: Maps the annotation of an option to the type of its record field. The value None is stored as 0.
_FIELD_TYPES = {float: float, float | None: float, int: int, int | None: int, bool: bool}


class HyperparameterValues(Record):
    """The hyperparameters that the collectors read. Those that an algorithm does not declare are 0."""

    learning_rate: float
    gamma: float
    normalize_reward: bool
    discount_updates: bool
    ent_coef: float
    restraint: float
    settling_steps: int


@compute_once
def get_values_class(settings_class: type) -> type[HyperparameterValues]:
    """Return the record class with a field for each float, int or bool option of ``settings_class``."""
    hints = get_type_hints(settings_class)
    annotations = {
        option.name: _FIELD_TYPES[hints[option.name]]
        for option in fields(settings_class)
        if hints[option.name] in _FIELD_TYPES
    }
    class_attributes = {
        "__module__": settings_class.__module__,
        "__qualname__": f"{settings_class.__qualname__}.HyperparameterValues",
    }
    return type("HyperparameterValues", (HyperparameterValues,), {"__annotations__": annotations, **class_attributes})


def evaluate_schedule(name: str, schedule: Callable[[float], float], progress: float) -> float:
    """Return ``schedule(progress)``. Raise ``ValueError`` if the result is negative or not finite."""
    value = float(schedule(progress))
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must not be negative or NaN, but is {value} with {progress:.2%} of the run remaining")
    return value


def _call_schedules(values: HyperparameterValues, schedules: dict[str, Any], progress: np.ndarray) -> None:
    for name, schedule in schedules.items():
        setattr(values, name, evaluate_schedule(name, schedule, progress.item()))


class ScheduleEvaluator(Record):
    """Updates ``HyperparameterValues`` from the settings and schedules. Linear schedules run in compiled code."""

    supports_any_dtype = True
    #: A float64 view of the memory of the hyperparameter values.
    storage: Floats
    #: The index in ``storage`` of each linear schedule's value.
    linear_indices: Indices
    #: The start value, end value and end fraction of each linear schedule, of shape (schedules, 3).
    linear_parameters: Table
    progress: Floats
    call_python_schedules: Callback

    def __init__(self, values: HyperparameterValues, referenced_names: set[str]):
        """Bind to ``values``. The options in ``referenced_names``, which a custom rule reads, are always applied."""
        super().__init__(values.dtype, storage=values.words.view(np.float64), progress=np.ones(1))
        self.hyperparameter_values, self.referenced_names = values, referenced_names

    def apply_settings(self, settings: Any) -> None:
        """Copy the values and schedules of ``settings``. An option that has no effect in this variant is set to 0."""
        values, linear_schedules, python_schedules = self.hyperparameter_values, {}, {}
        for name, declaration in get_declared_options(settings.__class__).items():
            if name not in values.fields:
                continue
            is_unused = declaration.get_unmet_requirement(settings) and name not in self.referenced_names
            value = None if is_unused else getattr(settings, name)
            if parameters := get_linear_parameters(value):
                linear_schedules[values.fields[name].word_offset] = parameters
            elif callable(value):
                python_schedules[name] = value
            else:
                setattr(values, name, value or 0)
        self.linear_indices = np.array(list(linear_schedules), np.int64)
        self.linear_parameters = np.array(list(linear_schedules.values()), np.float64).reshape(-1, 3).copy()
        self.call_python_schedules = (
            partial(_call_schedules, values, python_schedules, self.progress) if python_schedules else noop
        )

    @kernel
    def set_progress(self, progress: float) -> None:
        """Evaluate all schedules at ``progress``, the fraction of the run that remains."""
        parameters = self.linear_parameters
        for k in range(len(self.linear_indices)):
            start, end, end_fraction = parameters[k, 0], parameters[k, 1], parameters[k, 2]
            has_ended = 1 - progress > end_fraction
            value = end if has_ended else start + (1 - progress) * (end - start) / end_fraction
            self.storage[self.linear_indices[k]] = value
        self.progress[0] = progress
        self.call_python_schedules()
