"""Loading of a trained model and its ``VecNormalize``, from memory or from a file."""

import json
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_pg.algorithms import PolicyGradient, load_policy
from sb3_pg.inference.history import (
    PASS_THROUGH_WRAPPER_PATTERN,
    find_history_transform,
    find_unsupported_wrappers,
    has_unknown_wrappers,
)
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.inference.zoo_config import find_zoo_config, get_zoo_wrapper_names, infer_env_layers, read_zoo_config
from sb3_pg.loop.vector_envs.description import WrapperRecord, describe_env
from sb3_pg.pickles import BytecodeVersionError, load_pickle
from sb3_pg.policies import Policy

ModelOrPath = PolicyGradient | str | os.PathLike
#: A ``VecNormalize`` or its path; None or True to find it automatically; False to omit it.
VecNormalizeSource = VecNormalize | str | os.PathLike | bool | None


@dataclass
class LoadedModel:
    """A model or a policy of any SB3 algorithm, with the sources of its observation preprocessing."""

    model: Any
    #: The model's attributes. For a file, those that SB3 pickled stay serialized.
    saved_attributes: dict[str, Any] = field(default_factory=dict)
    #: The model's ``VecNormalize``, or the path of the one next to its file.
    vec_normalize: VecNormalize | Path | None = None
    zoo_config_path: Path | None = None
    #: The argument for ``load_trained_policy``, if the model is one of sb3_pg's.
    sb3_pg_source: ModelOrPath | None = None
    #: The Zoo hyperparameters that rebuild the model's wrappers. Callers that import the Zoo set them.
    wrappers: dict[str, Any] = field(default_factory=dict)

    @property
    def requires_vec_normalize(self) -> bool:
        """Whether the model was trained with ``VecNormalize``. SB3 sets ``_last_original_obs`` only in that case."""
        has_original_obs = self.saved_attributes.get("_last_original_obs") is not None
        return has_original_obs or isinstance(self.vec_normalize, VecNormalize)

    @property
    def vec_normalize_pickle(self) -> bytes | None:
        """The pickled ``vec_normalize``, if there is one."""
        if isinstance(self.vec_normalize, Path):
            return self.vec_normalize.read_bytes()
        return None if self.vec_normalize is None else pickle.dumps(self.vec_normalize)


def _read_policy(path: Path) -> Policy:
    try:
        return load_policy(path)
    except OSError as error:
        raise OSError(f"Cannot read the model {path}: {error.strerror}") from None


def load_model(source: BaseAlgorithm | Path, read_file: Callable[[Path], Any] = _read_policy) -> LoadedModel:
    """Load ``source`` if it is a path, and find its ``VecNormalize`` and its Zoo configuration.

    :param read_file: Returns the model or the policy in a file. The default reads the policy of an sb3_pg model.
    """
    if isinstance(source, BaseAlgorithm):
        sb3_pg_model = source if isinstance(source, PolicyGradient) else None
        return LoadedModel(source, vars(source), source.get_vec_normalize_env(), sb3_pg_source=sb3_pg_model)
    model, config_path = read_file(source), find_zoo_config(source)
    with zipfile.ZipFile(source) as archive:
        attributes = json.loads(archive.read("data"))
    vec_normalize_path = _find_vec_normalize(source, config_path)
    return LoadedModel(
        model, attributes, vec_normalize_path, config_path, source if isinstance(model, Policy) else None
    )


def _find_vec_normalize(model_path: Path, zoo_config_path: Path | None) -> Path | None:
    """Return the first ``VecNormalize`` file that exists: the checkpoint's, the Zoo run's, or the directory's."""
    checkpoint_name = re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", model_path.name)
    candidates = [
        model_path.with_name(checkpoint_name),
        (zoo_config_path or model_path.resolve()).with_name("vecnormalize.pkl"),
        model_path.with_name("vecnormalize.pkl"),
    ]
    return next((path for path in candidates if path != model_path and path.is_file()), None)


def load_trained_policy(model: ModelOrPath, vec_normalize: VecNormalizeSource = None) -> TrainedPolicy:
    """Return the policy of an sb3_pg model or file, with its history transform and its ``VecNormalize``.

    :raises ValueError: If the model was trained with a wrapper whose effect cannot be reproduced.
    """
    if isinstance(model, (str, os.PathLike)):
        path = Path(model) if os.path.isfile(model) or str(model).endswith(".zip") else Path(f"{model}.zip")
        loaded = load_model(path)
        policy, env = loaded.model, None
        zoo_config = read_zoo_config(loaded.zoo_config_path) if loaded.zoo_config_path else {}
        layers = _get_saved_env_layers(loaded, zoo_config)
    elif isinstance(model, PolicyGradient):
        loaded, policy, env, zoo_config = load_model(model), model.policy, model.env, {}
        layers = get_env_layers(model)
        if env is not None:
            wrapper_names = _get_vec_wrapper_names(env, loaded.vec_normalize)
            _check_wrappers(wrapper_names + find_unsupported_wrappers(policy, layers), "The model's environment")
    else:
        raise ValueError(f"model must be an sb3_pg model or the path of one, got {type(model).__name__}")
    if not zoo_config and has_unknown_wrappers(policy, layers):
        warnings.warn(
            f"The wrappers inside {layers[-1]['name']} are unknown. The result is valid only if no wrapper between "
            "History and the policy changes observations or actions. To check, load the model with a DummyVecEnv.",
            stacklevel=3,
        )
    has_trained_critic = loaded.saved_attributes.get("baseline", "value") == "value"
    history = find_history_transform(policy, layers)
    trained_policy = TrainedPolicy(policy, loaded.model.predict, has_trained_critic, env, layers, history)
    if vec_normalize is None or vec_normalize is True:
        if loaded.requires_vec_normalize and loaded.vec_normalize is None:
            raise ValueError(
                "The model was trained with VecNormalize, but its statistics were not found. Pass their file with "
                "--vec-normalize (in Python, vec_normalize=). If it normalized only rewards, pass --no-vec-normalize "
                "(vec_normalize=False)."
            )
        # A file next to a model that was trained without VecNormalize belongs to another model.
        vec_normalize = loaded.vec_normalize if loaded.requires_vec_normalize else False
    if vec_normalize is not False:
        trained_policy.vec_normalize = _read_vec_normalize(vec_normalize, trained_policy.vec_normalize_layout.space)
        if history and history.normalizes_frames and (normalization := trained_policy.get_normalization()) is not None:
            # VecFrameStack pads with zeros after normalization, which equals padding with the mean before it.
            history.tables.initial_state[: policy.observations.width] = normalization[0]
    return trained_policy


def get_env_layers(model: PolicyGradient) -> list[WrapperRecord]:
    """Return the description of the model's environment, or of the environment that it was saved with."""
    return vars(model).get("_env_layers", []) if model.env is None else describe_env(model.env)


def _get_saved_env_layers(loaded: LoadedModel, zoo_config: dict[str, Any]) -> list[WrapperRecord]:
    """Return the environment description of a model file, and raise ``ValueError`` for unsupported wrappers."""
    _check_wrappers(get_zoo_wrapper_names(zoo_config), "The Zoo run")
    layers = loaded.saved_attributes.get("_env_layers")
    if not layers:
        if "VecFrameStack" in str(zoo_config.get("vec_env_wrapper")):
            _check_wrappers(["VecFrameStack as its vec_env_wrapper"], "The Zoo run")
        layers = infer_env_layers(zoo_config, loaded.model)
    _check_wrappers(find_unsupported_wrappers(loaded.model, layers), "The model's environment")
    return layers


def _get_vec_wrapper_names(env: Any, vec_normalize: object) -> list[str]:
    """Return the class paths of the ``VecEnvWrapper`` layers of ``env``, except ``vec_normalize`` and frame stacks."""
    names = []
    while isinstance(env, VecEnvWrapper):
        if env is not vec_normalize and type(env) is not VecFrameStack:
            names.append(f"{type(env).__module__}.{type(env).__name__}")
        env = env.venv
    return names


def _check_wrappers(wrapper_names: list[str], subject: str) -> None:
    """Raise ``ValueError``, with a message that starts with ``subject``, unless every wrapper is pass-through."""
    unsupported = [name for name in dict.fromkeys(wrapper_names) if not PASS_THROUGH_WRAPPER_PATTERN.fullmatch(name)]
    if unsupported:
        raise ValueError(
            f"{subject} uses {', '.join(unsupported)}, which may change observations or actions and cannot be "
            "included. To use the wrapped observations, load the model in Python without an environment and pass it."
        )


def _read_vec_normalize(source: Any, observation_space: spaces.Space) -> VecNormalize:
    """Unpickle ``source`` if it is a path, and check that it is a ``VecNormalize`` for ``observation_space``."""
    wrapper = source
    if isinstance(source, (str, os.PathLike)):
        try:
            wrapper = load_pickle(Path(source))
        except BytecodeVersionError, OSError:
            raise
        except Exception as error:  # Unpickling a corrupt file can raise any exception type.
            raise ValueError(f"{source} is corrupt or is not a saved VecNormalize: {error}") from None
    if not isinstance(wrapper, VecNormalize):
        raise ValueError(f"vec_normalize must be a VecNormalize or the path of one, got {source}")
    if wrapper.norm_obs and wrapper.observation_space != observation_space:
        raise ValueError(
            f"vec_normalize must have the model's observation space {observation_space}, "
            f"got {wrapper.observation_space}"
        )
    return wrapper
