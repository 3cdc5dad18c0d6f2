"""Format the command line that reproduces a comparison, or the Python call if no command line is equivalent."""

import ast
import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from sb3_pg.zoo.yaml_loader import NumberLoader


def format_command(algos: Any, envs: Any, options: dict[str, Any]) -> str:
    """Format a call of :func:`compare` with the arguments ``options``, omitting those that are None or empty."""
    options = {name: value for name, value in options.items() if value is not None and value != {} and value != []}
    options = {"algos": algos, "envs": envs, **options}
    try:
        return shlex.join(
            ["sb3-pg", "compare", *(argument for item in options.items() for argument in _format_option(*item))]
        )
    except ValueError:
        return (
            "compare(\n"
            + "".join(f"    {name}={_format_expression(value)},\n" for name, value in options.items())
            + ")"
        )


def _format_option(name: str, value: Any) -> Iterator[str]:
    """Yield the flag and values of one option. Raise ``ValueError`` if a command line cannot express them."""
    if name == "deterministic":
        yield "--deterministic" if value else "--stochastic"
        return
    yield "--" + name.replace("_", "-")
    if name in ("algos", "envs", "controllers", "gym_packages"):
        if not (isinstance(value, (list, tuple)) and all(isinstance(item, (str, os.PathLike)) for item in value)):
            raise ValueError(f"{name} must be a list of strings or paths on a command line, got {value!r}.")
        yield from map(os.fspath, value)
    elif name == "env_kwargs":
        yield from (f"{key}:{_format_literal(item)}" for key, item in value.items())
    elif name == "sweep":
        yield from (f"{key}:{_format_sweep_values(values)}" for key, values in value.items())
    elif isinstance(value, Mapping):
        yield from (f"{key}:{item}" for key, item in value.items())
    else:
        yield str(value)


def _format_literal(value: Any) -> str:
    """Return ``repr(value)``, or raise ``ValueError`` if it is not a Python literal."""
    try:
        ast.literal_eval(repr(value))
    except SyntaxError as error:
        raise ValueError(f"Expected a Python literal, got {value!r}.") from error
    return repr(value)


def parse_sweep_values(text: str) -> list[Any]:
    """Parse comma-separated YAML values, the inverse of :func:`_format_sweep_values`. ``None`` is also accepted."""
    try:
        values = yaml.load(f"[{text}]", NumberLoader)
    except yaml.YAMLError:
        raise ValueError(f"--sweep expects values such as 0.1,0.2 or [32],[64,64], got {text!r}.") from None
    return [None if value == "None" else value for value in values]


def _format_sweep_values(values: list[Any]) -> str:
    """Join ``values`` with commas, or raise ``ValueError`` if parsing would not restore them."""
    text = ",".join(map(str, values))
    if repr(parse_sweep_values(text)) != repr(values):
        raise ValueError(f"The sweep values {values!r} do not round-trip through {text!r}.")
    return text


def _format_expression(value: Any) -> str:
    """Format ``value`` as Python source, with classes and functions by name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_format_expression(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        items = ", ".join(_format_expression(item) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(os.fspath(value)) if isinstance(value, os.PathLike) else getattr(value, "__name__", None) or repr(value)
