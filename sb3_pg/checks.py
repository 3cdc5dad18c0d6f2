"""Argument checks. Each takes a name and a value, and returns the converted value or raises ``ValueError``."""

import difflib
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]


class DivergenceError(ValueError):
    """A value that training depends on is NaN or infinite. The weights keep their last finite values."""


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the nearest line outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Check:
    """Create a check for a finite number in [low, high], or in (low, high] if ``above`` is True.

    It also accepts numeric strings, because YAML parses ``1e-3`` as a string.
    """
    range_text = "" if low == -math.inf else f" above {low:g}" if above else f" of at least {low:g}"
    range_text += "" if high == math.inf else f" and at most {high:g}"

    def check(name: str, value: Any) -> float:
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError:
            result = math.nan
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise ValueError(f"{name} must be a finite number{range_text}, not {value!r}")
        return result

    return check


def whole(low: int) -> Check:
    """Create a check for an integer of at least ``low``."""

    def check(name: str, value: Any) -> int:
        result = number(low)(name, value)
        if not result.is_integer():
            raise ValueError(f"{name} must be an integer, not {value!r}")
        return int(result)

    return check


def flag(name: str, value: Any) -> bool:
    """Return ``value`` as a bool. Raise ``ValueError`` unless it is a Python or NumPy boolean."""
    if not isinstance(value, (bool, np.bool_)):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(*options: Any) -> Check:
    """Create a check for a value in ``options``, each of which is a string or None."""

    def check(name: str, value: Any) -> Any:
        if not (value is None or isinstance(value, str)) or value not in options:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
        return value

    return check


def optional(check: Check) -> Check:
    """Create a check that accepts None, and passes any other value to ``check``."""
    return lambda name, value: None if value is None else check(name, value)


def reject_unknown_names(names: Iterable[str], known_names: Iterable[str], owner: str, reasons: dict[str, str]) -> None:
    """Raise ``ValueError`` for the first of ``names`` that is not in ``known_names``.

    :param owner: The class or argument that received the names, for the error message.
    :param reasons: Explanations for specific unsupported names. For other names, the message suggests the closest
        match.
    """
    known_names = sorted(known_names)
    for name in names:
        if name in known_names:
            continue
        if name in reasons:
            raise ValueError(f"{name} does not apply to {owner}: {reasons[name]}.")
        close_matches = difflib.get_close_matches(str(name), known_names, 1)
        hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"It takes: {', '.join(known_names)}."
        raise ValueError(f"{owner} has no argument {name!r}. {hint}")


positive = number(0, above=True)
fraction = number(0, 1)
