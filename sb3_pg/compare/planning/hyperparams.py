"""Resolve an algorithm's hyperparameters from its Zoo entry or the user's file, and from the variant's overrides."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.utils import get_class_by_name
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg import zoo
from sb3_pg.compare.names import index_by_name, join_with_and, make_slug
from sb3_pg.compare.records import EnvConfig, EvaluationConfig, ExperimentConfig, Variant
from sb3_pg.zoo.config import check_entry, check_misspelled_ids, get_entry_keys, read_entries, read_yaml


@dataclass
class AlgorithmConfig:
    """An algorithm and its display name. ``entries`` are read from ``file``, or else from its Zoo file."""

    name: str
    algo: str
    algo_class: type[BaseAlgorithm]
    variant: Variant
    entries: dict[str, Any]
    file: str = ""
    #: The names of all environments in the comparison, each of which is a valid key of ``entries``.
    env_names: tuple[str, ...] = ()


def resolve_algorithms(algos: Any, conf_file: Any, env_names: list[str]) -> list[AlgorithmConfig]:
    """Resolve the class of each algorithm in ``algos``, and read its hyperparameter file."""
    algorithms = [_resolve_variant(name, variant, env_names) for name, variant in index_by_name("algos", algos).items()]
    if conf_file is None:
        return algorithms
    files = conf_file if isinstance(conf_file, Mapping) else {algorithm.name: conf_file for algorithm in algorithms}
    for key, file in files.items():
        if not isinstance(file, (str, os.PathLike)):
            raise ValueError(f"conf_file[{key!r}] must be a path or a module name, got {file!r}.")
        matching = [
            algorithm
            for algorithm in algorithms
            if algorithm.name == key or (algorithm.algo == key and algorithm.name not in files)
        ]
        if not matching:
            names = join_with_and([algorithm.name for algorithm in algorithms])
            raise ValueError(f"conf_file has the key {key!r}, but the algorithms are {names}.")
        entries = read_entries(os.path.expanduser(file))
        for algorithm in matching:
            algorithm.file, algorithm.entries = os.fspath(file), entries
            algorithm.env_names = tuple(env_names)
    return algorithms


def _resolve_variant(name: str, algo_spec: Any, env_names: list[str]) -> AlgorithmConfig:
    """Validate one item of ``algos``, and read its Zoo file unless ``zoo_settings`` is False."""
    variant = Variant(*algo_spec) if isinstance(algo_spec, tuple) else Variant(algo_spec)
    algo, algo_class = _resolve_algorithm_class(variant.algo)
    per_env = variant.per_env or {}
    if not isinstance(per_env, Mapping):
        raise ValueError(f"per_env of {name!r} must be a dict keyed by environment name, got {per_env!r}.")
    for env in per_env:
        if env not in env_names:
            raise ValueError(
                f"per_env of {name!r} has the key {env!r}, which is not one of the environments {env_names}."
            )
    for overrides in (variant.hyperparams or {}, *per_env.values()):
        if not isinstance(overrides, Mapping):
            raise ValueError(f"The hyperparameters of {name!r} must be a dict, got {overrides!r}.")
        if "n_timesteps" in overrides:
            raise ValueError(
                f"The hyperparameters of {name!r} must not set n_timesteps, got {overrides['n_timesteps']!r}: all "
                "runs have the same budget."
            )
    uses_zoo_file = ALGOS.get(algo) is algo_class and variant.zoo_settings
    return AlgorithmConfig(
        name, algo, algo_class, variant, read_yaml(zoo.hyperparams_file(algo)) if uses_zoo_file else {}
    )


def _resolve_algorithm_class(algo: Any) -> tuple[str, type[BaseAlgorithm]]:
    """Return the Zoo name and the class of ``algo``. For a class outside the Zoo, derive a name from the class name."""
    algo_class = algo
    if isinstance(algo, str):
        try:
            algo_class = get_class_by_name(algo) if "." in algo.strip(".") else ALGOS.get(algo.lower())
        except (ImportError, AttributeError) as error:
            raise ValueError(f"Cannot import the algorithm {algo!r}: {error}") from error
    if not (isinstance(algo_class, type) and issubclass(algo_class, BaseAlgorithm)):
        raise ValueError(
            f"Unknown algorithm {algo!r}. Choose from {', '.join(sorted(ALGOS))}, "
            "or pass a class or its path, such as sb3_contrib.MaskablePPO."
        )
    zoo_names = (name for name, zoo_class in ALGOS.items() if zoo_class is algo_class)
    return next(zoo_names, make_slug(algo_class.__name__.lower())), algo_class


def select_policy_name(algo_class: type[BaseAlgorithm], preferred_name: str) -> str:
    """Return ``preferred_name`` or its LSTM version if ``algo_class`` has that alias, or else ``"MlpPolicy"``."""
    names = (preferred_name, preferred_name.replace("Policy", "LstmPolicy"))
    return next((name for name in names if name in algo_class.policy_aliases), "MlpPolicy")


def build_experiment(
    algorithm: AlgorithmConfig, env_config: EnvConfig, evaluation: EvaluationConfig, env_kwargs: dict[str, Any]
) -> ExperimentConfig:
    """Combine an algorithm and an environment, with the resolved hyperparameters and a description of their source."""
    variant, key = algorithm.variant, _select_entry_key(algorithm, env_config)
    entry, is_tuned = dict(algorithm.entries.get(key, {})), key != "default"
    policy = select_policy_name(algorithm.algo_class, env_config.policy)
    if algorithm.file:
        if not is_tuned and entry.get("policy") == "MlpPolicy" and policy.startswith("MultiInput"):
            entry["policy"] = policy  # As `train` does
    elif not is_tuned and (
        entry.get("policy") not in algorithm.algo_class.policy_aliases or not policy.startswith("Mlp")
    ):
        entry["policy"] = policy

    overrides = {**(variant.hyperparams or {}), **(variant.per_env or {}).get(env_config.name, {})}
    entry |= {"env_kwargs": env_kwargs} if env_kwargs else {}
    entry |= overrides
    validate_hyperparams(entry, algorithm.file or f"the settings of {algorithm.name!r}")

    # The Zoo's commands require a directory named after the algorithm, so each variant has its own log directory.
    class_name = algorithm.algo_class.__name__.lower()
    has_algorithm_name = algorithm.name.rpartition(".")[2].lower() in (algorithm.algo, class_name)
    is_unmodified = has_algorithm_name and variant.zoo_settings and not overrides
    return ExperimentConfig(
        algorithm.name,
        algorithm.algo,
        algorithm.algo_class,
        env_config,
        entry,
        Path(algorithm.file).name or ("tuned" if is_tuned else "defaults"),
        Path(algorithm.algo) if is_unmodified else Path("variants", make_slug(algorithm.name), algorithm.algo),
        evaluation,
        origin=_describe_origin(algorithm, key, overrides),
        uses_default_entry=not is_tuned,
        uses_conf_file=bool(algorithm.file),
        overrides=overrides,
    )


def validate_hyperparams(entry: dict[str, Any], source: str) -> None:
    """Validate a Zoo entry in place, and remove its ``n_timesteps``. Error messages cite ``source``."""
    entry["n_timesteps"] = 1
    check_entry(entry, source)
    del entry["n_timesteps"]


def _select_entry_key(algorithm: AlgorithmConfig, env_config: EnvConfig) -> str:
    """Return the key of the hyperparameter entry for the environment, or ``"default"``."""
    atari_keys = ["atari"] if "AtariEnv" in str(env_config.spec.entry_point) else []
    keys = [*get_entry_keys(env_config.name), *get_entry_keys(env_config.spec.id), *atari_keys]
    key = next((key for key in keys if key in algorithm.entries), "default")
    if algorithm.file and key in ("default", *atari_keys):
        check_misspelled_ids(
            [name for name in algorithm.entries if name not in algorithm.env_names], keys, algorithm.file
        )
    if algorithm.file and not isinstance(algorithm.entries.get(key), Mapping):
        raise ValueError(f"{algorithm.file} has no entry for {env_config.name} and no 'default' entry.")
    return key


def _describe_origin(algorithm: AlgorithmConfig, key: str, overrides: dict[str, Any]) -> str:
    """Describe the source of the hyperparameters, for the column ``origin``."""
    package = "sb3_pg" if algorithm.algo in zoo.ALGORITHMS else "the RL Zoo"
    file = algorithm.file or f"{package}'s {algorithm.algo}.yml"
    description = f"the entry “{key}” of {file}" if key in algorithm.entries else "the defaults of its constructor"
    return (
        f"{description}, with {join_with_and(list(map(str, overrides)))} set from Python" if overrides else description
    )
