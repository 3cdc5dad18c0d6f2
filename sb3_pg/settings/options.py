"""Declaration of options as dataclass fields, with their defaults, checks and search ranges."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal

from sb3_pg import checks
from sb3_pg.settings.schedules import LinearDecay

#: The default of every argument that depends on the preset, the policy or another argument.
AUTO: Any = "auto"
#: A number that may be specified as a schedule. A rule receives its current value.
Rate = float


def is_auto(value: Any) -> bool:
    """Return whether ``value`` is the string ``"auto"``."""
    return isinstance(value, str) and value == AUTO


@dataclass(frozen=True)
class SameAs:
    """A default that equals the option ``name``, and is updated when that option changes."""

    name: str


@dataclass(frozen=True)
class Around:
    """A search range from value / ``factor`` to value × ``factor``. An integer option is at least ``least``."""

    factor: float
    least: int = 2


@dataclass(frozen=True)
class Between:
    """A search range from ``low`` to ``high``, which is sampled log-uniformly if ``log`` is True."""

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Requirement:
    """A condition on the settings under which an option has an effect, and its description for warnings."""

    condition: Callable[[Any], Any]
    description: str


@dataclass(frozen=True)
class Option:
    """The declaration of one option.

    :param default: A value, or a function of the ``HyperparameterResolver``.
    :param check: Takes the name and a value, and returns the converted value or raises ``ValueError``.
    :param textbook: The default under ``preset="textbook"``, if it differs.
    :param requirement: The condition under which the option has an effect, or None if it always has one.
    :param sb3_defaults: SB3's defaults for the option, which cause no warning where it has no effect.
    :param search: The range for hyperparameter search, or a function of the settings that returns it or None.
    :param on_change: The result of a change after construction: ``"apply"`` the value, ``"rebuild"`` the collector, or
        ``"raise"`` an error.
    """

    default: Any
    check: checks.Check
    textbook: Any = AUTO
    requirement: Requirement | None = None
    sb3_defaults: tuple[Any, ...] = ()
    search: Any = None
    on_change: Literal["apply", "rebuild", "raise"] = "apply"

    @property
    def signature_default(self) -> Any:
        """The default to show in a signature: the value if it is constant, and otherwise ``AUTO``."""
        is_constant = not (callable(self.default) or isinstance(self.default, SameAs)) and is_auto(self.textbook)
        return self.default if is_constant else AUTO

    def get_unmet_requirement(self, settings: Any) -> str | None:
        """Return the description of ``requirement`` if ``settings`` do not meet it, and otherwise None."""
        if self.requirement is None or self.requirement.condition(settings):
            return None
        return self.requirement.description


def option(default: Any, check: checks.Check, **kwargs: Any) -> Any:
    """Declare a field of a ``Settings`` dataclass. The arguments are those of ``Option``."""
    return _create_field(Option(default, check, **kwargs))


def changed(owner: type, name: str, **changes: Any) -> Any:
    """Redeclare the option ``name`` of the base class ``owner``, with ``changes`` to the arguments of ``option``."""
    return _create_field(replace(get_declared_options(owner)[name], **changes))


def _create_field(declaration: Option) -> Any:
    return field(default=declaration.signature_default, metadata={"option": declaration})


@cache
def get_declared_options(settings_class: Any) -> dict[str, Option]:
    """Return the options of a ``Settings`` dataclass by name."""
    undeclared_names = [
        option_field.name for option_field in fields(settings_class) if "option" not in option_field.metadata
    ]
    if undeclared_names or "__dataclass_fields__" not in vars(settings_class):
        raise TypeError(
            f"{settings_class.__name__} must be a @dataclass whose every field is an option(default, check)"
        )
    return {option_field.name: option_field.metadata["option"] for option_field in fields(settings_class)}


def rate(name: str, value: Any) -> Any:
    """Check a non-negative number, a function of the remaining progress, or a string such as ``"lin_0.001"``."""
    if callable(value):
        checks.number(0)(f"The first value of the schedule {name}", value(1.0))
        return value
    if isinstance(value, str) and value.startswith("lin_"):
        return LinearDecay(checks.number(0)(name, value.removeprefix("lin_")))
    return checks.number(0)(name, value)
