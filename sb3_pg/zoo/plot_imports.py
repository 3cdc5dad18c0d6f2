"""Import the Zoo's plot scripts whether or not their optional dependency ``rliable`` is importable."""

import importlib
import sys
from types import ModuleType
from typing import Any
from unittest.mock import patch

from pandas.util import _decorators


def _import_rliable() -> None:
    """Import ``rliable``. Its dependency ``arch<8`` omits the first argument of pandas 3's ``deprecate_kwarg``."""
    original = _decorators.deprecate_kwarg

    def deprecate_kwarg(*args: Any, **kwargs: Any) -> Any:
        return original(*((FutureWarning, *args) if args and isinstance(args[0], str) else args), **kwargs)

    with patch.object(_decorators, "deprecate_kwarg", deprecate_kwarg):
        for name in ("library", "metrics", "plot_utils"):
            importlib.import_module(f"rliable.{name}")


def import_plot_scripts() -> tuple[ModuleType, Exception | None]:
    """Return the package ``rl_zoo3.plots``, and the exception that importing ``rliable`` raised, if any."""
    try:
        _import_rliable()
    except Exception as error:
        # The Zoo catches only ImportError, which a None entry in sys.modules raises.
        sys.modules["rliable"] = None  # type: ignore[assignment]
        try:
            return importlib.import_module("rl_zoo3.plots"), error
        finally:
            del sys.modules["rliable"]
    return importlib.import_module("rl_zoo3.plots"), None
