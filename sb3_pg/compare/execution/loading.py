"""Resolution of an entry of ``controllers``: a path, a ``module:name`` string or an object."""

import inspect
import os
import pkgutil
import zipfile
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.utils import get_saved_hyperparams
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import json_to_data

from sb3_pg.algorithms import load_policy
from sb3_pg.algorithms.serialization.bytecode import check_bytecode_version
from sb3_pg.inference.controllers import load_python_object
from sb3_pg.inference.loading import LoadedModel, load_model
from sb3_pg.policies import Policy

#: The Zoo hyperparameters that add wrappers to the environment.
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack")
#: Placeholders for attributes that inference does not use. A saved schedule may be bytecode of another Python version.
_TRAINING_PLACEHOLDERS = {
    "buffer_size": 1,
    "learning_rate": 1e-3,
    "lr_schedule": None,
    "clip_range": 0.2,
    "clip_range_vf": None,
}


def load_controller(source: Any) -> Any:
    """Return a ``LoadedModel`` for a model, or else the function, class or object that ``source`` refers to."""
    if isinstance(source, (str, os.PathLike)):
        source = _resolve_reference(os.path.expanduser(source))
    if isinstance(source, BaseAlgorithm):
        return load_model(source)
    if isinstance(source, BasePolicy):
        return LoadedModel(source)
    if not (isinstance(source, LoadedModel) or callable(source) or hasattr(source, "act")):
        raise ValueError(f"a controller must be a function, an object with an act method, or a model, got {source!r}")
    return source


def _resolve_reference(reference: str) -> Any:
    """Load the object that a path, ``path.py:name`` or ``module:name`` refers to."""
    module, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    if module.endswith(".py"):
        return load_python_object(module, name)
    if reference.endswith(".zip") or zipfile.is_zipfile(reference):
        return _load_model_with_wrappers(Path(reference))
    if not module or os.path.exists(reference):
        raise ValueError(f"expected module:name, an exported .py file, or a model's .zip file, got {reference!r}")
    return pkgutil.resolve_name(reference)


def _load_model_with_wrappers(path: Path) -> LoadedModel:
    """Load a model file of any Zoo algorithm, with the wrapper hyperparameters of its Zoo run if it has one."""
    loaded = load_model(path, _read_model_file)
    is_normalized = loaded.requires_vec_normalize
    if loaded.zoo_config_path is not None:
        hyperparams = get_saved_hyperparams(str(loaded.zoo_config_path.parent))[0]
        loaded.wrappers = {key: hyperparams[key] for key in _WRAPPER_KEYS if key in hyperparams}
        is_normalized = is_normalized or bool(hyperparams["normalize"])
    if not is_normalized:
        loaded.vec_normalize = None
    elif loaded.vec_normalize is None:
        expected_path = path.with_name("vecnormalize.pkl")
        raise ValueError(f"the model was trained behind a VecNormalize wrapper. Save that wrapper as {expected_path}")
    return loaded


def _read_model_file(path: Path) -> BaseAlgorithm | Policy:
    """Return the policy in an sb3_pg file, or the model in the file of another algorithm."""
    check_bytecode_version(path, path, lambda name: name not in _TRAINING_PLACEHOLDERS)
    with zipfile.ZipFile(path) as archive:
        attributes = json_to_data(archive.read("data").decode(), _TRAINING_PLACEHOLDERS)
    if issubclass(attributes["policy_class"], Policy):
        return load_policy(path)
    return _infer_algorithm_class(attributes).load(path, device="cpu", custom_objects=_TRAINING_PLACEHOLDERS)


def _infer_algorithm_class(attributes: dict[str, Any]) -> type[BaseAlgorithm]:
    """Return the algorithm that supports the saved policy class and has the fewest arguments missing from the file.

    SB3's files do not record their algorithm class.
    """
    policy_class = attributes["policy_class"]
    zoo_classes: list[Any] = [*ALGOS.values(), MaskablePPO]
    candidates = [cls for cls in zoo_classes if issubclass(policy_class, tuple(cls.policy_aliases.values()))]
    if not candidates:
        raise ValueError(f"no Zoo algorithm supports {policy_class.__name__}. Load the model in Python and pass it")

    def compute_mismatch(cls: type[BaseAlgorithm]) -> tuple[bool, int]:
        is_policy_subclass = policy_class not in cls.policy_aliases.values()
        return is_policy_subclass, len(inspect.signature(cls).parameters.keys() - attributes.keys())

    return min(candidates, key=compute_mismatch)
