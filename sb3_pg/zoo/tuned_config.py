"""Merge a trial's parameters into a hyperparameter entry, and serialize an entry as YAML."""

import json
import sys
import textwrap
from typing import Any

import numpy as np
import yaml
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_pg.zoo.registry import ALGORITHMS

#: The Zoo evaluates a string under these keys as Python.
_PYTHON_SOURCE_KEYS = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "monitor_kwargs")
#: The Zoo imports the classes that these keys name.
_IMPORT_PATH_KEYS = ("policy", "env_wrapper", "vec_env_wrapper", "callback")
_HER_KEYS = ("n_sampled_goal", "goal_selection_strategy")


def apply_trial_params(algo: str, entry: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """
    Return a copy of ``entry`` that is updated with a trial's parameters.

    :param algo: The Zoo name of the algorithm whose search space produced the trial
    :param entry: The study's base entry
    :param params: ``trial.params``
    """
    sampled = HYPERPARAMS_CONVERTER[algo](params)
    if "noise_type" in sampled and sampled["noise_type"] is None:  # The trial then uses the entry's action noise.
        del sampled["noise_type"], sampled["noise_std"]
    if her_kwargs := {key: sampled.pop(key) for key in _HER_KEYS if key in sampled}:
        sampled["replay_buffer_kwargs"] = merge_kwargs(entry.get("replay_buffer_kwargs"), her_kwargs)
    if algo in ALGORITHMS and "policy_kwargs" in sampled:
        sampled["policy_kwargs"] = merge_kwargs(entry.get("policy_kwargs"), sampled["policy_kwargs"])
    return {**entry, **sampled}


def merge_kwargs(kwargs: str | dict[str, Any] | None, overrides: dict[str, Any]) -> str | dict[str, Any]:
    """Return ``kwargs`` updated with ``overrides``. If ``kwargs`` is Python source, the result is source too."""
    return f"{kwargs.strip()} | {overrides}" if isinstance(kwargs, str) else {**(kwargs or {}), **overrides}


def serialize_entry(name: str, entry: dict[str, Any]) -> tuple[str, list[str]]:
    """
    Serialize one entry of a hyperparameter file.

    :param name: The environment id
    :param entry: The hyperparameters
    :return: The YAML text, and the keys that were omitted because their values are neither plain data nor importable
    """
    serialized, omitted_keys = {}, []
    for key, value in entry.items():
        try:
            serialized[key] = _serialize_value(key, value)
        except _UnserializableValueError:
            omitted_keys.append(key)
    text = yaml.safe_dump({name: serialized}, sort_keys=False, allow_unicode=True, width=1000)
    comments = "".join(f"# {key} is omitted, because its value cannot be serialized as YAML.\n" for key in omitted_keys)
    return text + textwrap.indent(comments, "  "), omitted_keys


class _UnserializableValueError(Exception):
    """A value is neither plain data nor a class or function that can be imported."""


def _serialize_value(key: str, value: Any) -> Any:
    try:
        return _convert_to_yaml_types(value, allow_import_paths=key in _IMPORT_PATH_KEYS)
    except _UnserializableValueError:
        if key in _PYTHON_SOURCE_KEYS:
            return _format_as_python(value)
        raise


def _convert_to_yaml_types(value: Any, allow_import_paths: bool = False) -> Any:
    """Convert ``value`` to YAML types. With ``allow_import_paths``, a class becomes its dotted path."""
    if isinstance(value, dict):
        return {
            _convert_to_yaml_types(key, allow_import_paths): _convert_to_yaml_types(item) for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_convert_to_yaml_types(item, allow_import_paths) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (str, bool, int, float):
        return value
    if allow_import_paths:
        return _get_import_path(value)
    raise _UnserializableValueError


def _format_as_python(value: Any) -> str:
    """Return a Python expression that the Zoo evaluates to ``value``."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_format_as_python(key)}: {_format_as_python(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(_format_as_python, value)) + "]"
    if isinstance(value, str):  # Double quotes need no escaping inside a single-quoted YAML string.
        return json.dumps(value, ensure_ascii=False)
    if not callable(value):
        return repr(_convert_to_yaml_types(value))
    path = _get_import_path(value)
    return (
        f"nn.{value.__name__}"
        if path.startswith("torch.nn.modules.")
        else f"get_class_by_name({_format_as_python(path)})"
    )


def _get_import_path(value: Any) -> str:
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not value:
        raise _UnserializableValueError
    return f"{module}.{name}"
