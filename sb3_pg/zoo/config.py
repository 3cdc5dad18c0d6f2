"""Parse and validate hyperparameters from a configuration file or from ``--hyperparams``."""

import argparse
import difflib
import importlib
import re
import runpy
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3.utils import StoreDict

from sb3_pg.envs import GYMNASIUM_IDS
from sb3_pg.zoo.registry import hyperparams_file
from sb3_pg.zoo.yaml_loader import NumberLoader, find_ambiguous_count

_REQUIRED_KEYS = ("policy", "n_timesteps")
_INTEGER_KEYS = ("n_timesteps", "n_envs", "frame_stack")
#: Characters that render as spaces but are not valid YAML indentation, with their names for error messages.
_INVALID_WHITESPACE = {"\t": "tabs", "\N{NO-BREAK SPACE}": "no-break spaces"}


class _HyperparameterFileLoader(NumberLoader):
    """A YAML loader that raises an error for a top-level hyperparameter, which would be parsed as an unused entry."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for key, value in node.value if self.check_event(yaml.DocumentEndEvent) else ():
            is_entry = isinstance(value, yaml.MappingNode) and not str(key.value).endswith("_kwargs")
            if not is_entry and value not in self.anchors.values():
                message = f"{key.value!r} is not an entry: indent it under an environment id or 'default'"
                raise yaml.MarkedYAMLError(problem=message, problem_mark=key.start_mark)
        return node


def read_yaml(path: str | Path) -> dict[str, Any]:
    """
    Read a hyperparameter file.

    :param path: A YAML file in UTF-8, or in UTF-16 with a byte-order mark
    :return: Its entries, by environment id
    """
    try:
        with open(path, "rb") as file:
            entries = yaml.load(file, _HyperparameterFileLoader)
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.position}). Save it as UTF-8."
        ) from None
    except yaml.YAMLError as error:
        text = Path(path).read_text("utf-8", errors="replace")
        hints = [
            f"\nThe file has {name}: use plain spaces."
            for character, name in _INVALID_WHITESPACE.items()
            if character in text
        ]
        raise ValueError(f"{path} cannot be read: {error}{''.join(hints)}") from None
    if not isinstance(entries, dict) or not entries:
        raise ValueError(
            f"{path} has no entries. Expected a mapping from environment ids or 'default' to hyperparameters, "
            f"got {entries!r}."
        )
    return entries


def read_entries(source: str) -> dict[str, Any]:
    """
    Read the hyperparameter entries from the value of ``--conf-file``.

    :param source: A YAML file, or a Python file or module that defines ``hyperparams``
    :return: Its entries, by environment id
    """
    if source.endswith(".py"):
        variables = runpy.run_path(source)
    elif source.lower().endswith((".yml", ".yaml")) or Path(source).is_file():
        return read_yaml(source)
    else:
        try:
            variables = vars(importlib.import_module(source))
        except ModuleNotFoundError as error:
            raise ValueError(f"{source} is not a file, and cannot be imported: {error}.") from error
    if not isinstance(variables.get("hyperparams"), dict):
        raise ValueError(
            f"{source} must define 'hyperparams' as a dict of entries by environment id, "
            f"got {variables.get('hyperparams')!r}."
        )
    return variables["hyperparams"]


def get_entry_keys(env_id: str) -> list[str]:
    """Return the keys that match ``env_id`` in priority order: the id itself, then a compiled port's Gymnasium id."""
    return [env_id, GYMNASIUM_IDS[env_id]] if env_id in GYMNASIUM_IDS else [env_id]


def _normalize_id(env_id: str) -> str:
    return re.sub(r"[\W_]", "", env_id).casefold()


def check_misspelled_ids(keys: Iterable[Any], env_ids: list[str], source: str) -> None:
    """
    Detect an entry that was probably intended for an environment that has no entry.

    A key that differs only in case or punctuation raises ``ValueError``. Another similar key only warns, because it
    may belong to an environment that is not registered in this process.

    :param keys: The keys of the file's entries
    :param env_ids: The keys that would match the environment
    :param source: The file's name, for error messages
    """
    expected_ids = {_normalize_id(env_id): env_id for env_id in env_ids}
    for key in map(str, keys):
        if key in gym.registry or key in env_ids:
            continue
        normalized_key = _normalize_id(key)
        if normalized_key in expected_ids:
            raise ValueError(
                f"The entry {key!r} in {source} does not match {expected_ids[normalized_key]!r}: case and punctuation "
                "must be equal. Rename the entry."
            )
        for expected_id, env_id in expected_ids.items():
            is_unversioned = normalized_key == re.sub(r"v\d+$", "", expected_id)
            if is_unversioned or difflib.SequenceMatcher(None, normalized_key, expected_id).ratio() >= 0.85:
                warnings.warn(
                    f"The entry {key!r} in {source} is not a registered environment id, and is not used for "
                    f"{env_id!r}. Rename it if it is misspelled.",
                    stacklevel=2,
                )
                break


def select_entry_key(entries: dict[str, Any], env_id: str, is_atari: bool, source: str) -> str:
    """
    Return the key of the entry for ``env_id``: a matching id, or else ``"atari"`` or ``"default"``.

    :param entries: The entries of a hyperparameter file, by key
    :param env_id: The id of the environment
    :param is_atari: Whether the environment is an Atari game, whose fallback key is ``"atari"``
    :param source: The file's name, for error messages
    """
    fallback_key = "atari" if is_atari else "default"
    for name in get_entry_keys(env_id):
        if name in entries:
            return name
    if Path(source).parent != hyperparams_file("ppo").parent:  # The Zoo's own files contain obsolete ids.
        check_misspelled_ids(entries, get_entry_keys(env_id), source)
    if fallback_key in entries:
        return fallback_key
    raise ValueError(f"{source} has no entry for {' or '.join(get_entry_keys(env_id))} and no {fallback_key!r} entry.")


def check_entry(entry: dict[str, Any], source: str) -> None:
    """
    Validate the keys that the Zoo reads, and convert the values of ``_INTEGER_KEYS`` to ``int`` in place.

    :param entry: The hyperparameters of one run
    :param source: The origin of ``entry``, for error messages
    """
    for key in _REQUIRED_KEYS:
        if entry.get(key) is None:
            similar_keys = difflib.get_close_matches(key, [name for name in entry if name != key], n=1, cutoff=0.75)
            raise ValueError(
                f"The entry in {source} needs {key!r}."
                + (f" Is {similar_keys[0]!r} a misspelling?" if similar_keys else "")
            )
    for key in _INTEGER_KEYS:
        if key in entry:
            entry[key] = _parse_positive_integer(key, entry[key], source)
    normalize = entry.get("normalize")
    if isinstance(normalize, str) and not normalize.lstrip().startswith(("{", "dict(")):
        raise ValueError(f"normalize must be true, false (without quotes) or a mapping, got {normalize!r} ({source}).")


def _parse_positive_integer(key: str, value: Any, source: str) -> int:
    try:
        number = float(value)
    except TypeError, ValueError:
        number = 0.0
    if isinstance(value, bool) or number < 1 or not number.is_integer():
        raise ValueError(f"{key} must be a positive integer, such as 100000 or 1e5, got {value!r} ({source}).")
    return int(number)


class StoreKeyValuePairs(StoreDict):
    """
    An argparse action that evaluates the values of ``key:value`` arguments as Python, like the Zoo's ``StoreDict``.

    For ``--hyperparams`` it falls back to YAML, so ``policy:LinearPolicy`` needs no quotes.
    """

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        pairs = dict(getattr(namespace, self.dest) or {})
        for pair in values:
            key, _, text = pair.partition(":")
            if not text:
                raise argparse.ArgumentError(self, f"expected key:value with a colon and no space, got {pair!r}")
            if message := find_ambiguous_count(key, text):
                raise argparse.ArgumentError(self, message)
            try:
                super().__call__(parser, namespace, [pair], option_string)
                pairs.update(getattr(namespace, self.dest))
            except (NameError, SyntaxError) as error:
                pairs[key] = self._parse_yaml_value(key, text, error)
        setattr(namespace, self.dest, pairs)

    def _parse_yaml_value(self, key: str, text: str, python_error: Exception) -> Any:
        if self.dest != "hyperparams":
            message = f"the value of {key} must be Python, got {text} ({python_error}). Quote it: {key}:\"'{text}'\"."
            raise argparse.ArgumentError(self, message)
        try:
            return yaml.load(text, NumberLoader)
        except yaml.YAMLError as error:
            message = f"the value of {key} is neither Python nor YAML: {text} ({getattr(error, 'problem', error)})"
            raise argparse.ArgumentError(self, message) from None
