"""Saves and loads a model."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.save_util import json_to_data, recursive_getattr, save_to_zip_file

from sb3_pg import checks
from sb3_pg.algorithms.arguments import filter_supported_arguments
from sb3_pg.algorithms.serialization import archive, format_2
from sb3_pg.algorithms.serialization.bytecode import check_bytecode_version
from sb3_pg.algorithms.serialization.format_1 import CUSTOM_ALGORITHM_NAME
from sb3_pg.algorithms.serialization.state_validation import validate_state
from sb3_pg.jit.user_code import is_package_code
from sb3_pg.loop.vector_envs.description import describe_env
from sb3_pg.policies import Policy
from sb3_pg.settings import AUTO

#: The model's attributes that are rebuilt from the others, and so are not saved.
DERIVED_ATTRIBUTES = (
    *("lr_schedule", "_auto_device", "_hyperparameters", "_diagnostics"),
    *("_collector", "_collector_state", "_collector_dependencies", "_rollout_buffer"),
)


@dataclass
class SavedModel:
    """What ``load`` passes to ``_setup_model`` in addition to SB3's attributes.

    :param contents: The contents of the archive's state file.
    :param overridden_names: The names of the arguments and custom objects that were passed to ``load``.
    """

    contents: dict[str, Any]
    overridden_names: list[str]

    def restore_runtime_state(self, model: Any) -> None:
        """Restore the policy's dtype, generator and frozen parameters, and seed an environment that will be reset."""
        _restore_policy(model.policy, self.contents)
        if self.contents["n_envs"] != model.n_envs:
            model._last_obs = None
        if model._last_obs is None and model.env is not None and model.seed is not None:
            model.env.seed(model.seed)

    def get_validated_state(self, model: Any, initial_state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the saved learning state under the current keys, after validating it against ``initial_state``."""
        contents, options, names = self.contents, model.get_options(), self.overridden_names
        if contents["format_version"] <= 2:
            contents = format_2.upgrade_state(contents, initial_state.keys())
        change_kinds = {options[name].on_change for name in names if name in options}
        selects_variant = bool(change_kinds - {"apply"}) or any(name.startswith("policy") for name in names)
        allows_new_fields = selects_variant or contents.get("has_no_rule", False)
        validate_state(
            contents["state"],
            initial_state,
            (contents["n_envs"], model.n_envs),
            contents.get("absent_keys", ()),
            allows_new_shapes=allows_new_fields or bool(change_kinds),
            allows_new_fields=allows_new_fields,
        )
        return contents["state"]


def _find_file_owner(algorithm_class: type) -> type:
    """Return the nearest class that sets ``rule_class``. A subclass that keeps the rule shares its files."""
    return next(base for base in algorithm_class.__mro__ if "rule_class" in vars(base))


def save_model(model: Any, path: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Write SB3's zip, with the learning state and the format version added."""
    contents = {
        "state": model.collector.state_dict(),
        "frozen": [name for name, parameter in model.policy.named_parameters() if not parameter.requires_grad],
        "dtype": str(model.policy.dtype).removeprefix("torch."),
        "predict_rng": model.policy.rng,
        "n_envs": model.n_envs,
    }
    module_names, tensor_names = model._get_torch_save_params()
    excluded_names = {*model._excluded_save_params(), *(exclude or ())} - {*(include or ())}
    excluded_names |= {name.partition(".")[0] for name in module_names + tensor_names}
    data = {name: value for name, value in model.get_resumable_attributes().items() if name not in excluded_names}
    if model.env is not None:
        data["_env_layers"] = describe_env(model.env)  # An export must reproduce frame stacking.
    sb3_zip, tensors = io.BytesIO(), {name: recursive_getattr(model, name) for name in tensor_names}
    save_to_zip_file(sb3_zip, data, model.get_parameters(), tensors or None)
    archive.write_archive(path, sb3_zip, _find_file_owner(type(model)).__name__, contents)


def load_model(
    algorithm_class: Any,
    sb3_load: Callable[..., Any],
    path: Any,
    device: th.device | str,
    custom_objects: dict[str, Any] | None,
    arguments: dict[str, Any],
) -> Any:
    """Read and validate a model file, and build the model with ``sb3_load``, which is ``BaseAlgorithm.load``."""
    arguments = filter_supported_arguments(
        arguments, algorithm_class.rule_class.settings_class, algorithm_class.__name__
    )
    sb3_zip, saved_class_name, contents = archive.read_archive(path)
    owner = _find_file_owner(algorithm_class)
    if saved_class_name != owner.__name__ and (is_package_code(owner) or saved_class_name != CUSTOM_ALGORITHM_NAME):
        raise ValueError(f"{path} was saved by {saved_class_name}; load it with {saved_class_name}.load")
    check_bytecode_version(path, sb3_zip, lambda name: name not in (custom_objects or ()))
    # The Zoo's enjoy command always passes a learning_rate.
    overridden_names = [*arguments, *(name for name in custom_objects or () if name != "learning_rate")]
    arguments["_saved_model"] = SavedModel(contents, overridden_names)
    if "stats_window_size" in arguments:
        arguments["_stats_window_size"] = checks.whole(1)("stats_window_size", arguments.pop("stats_window_size"))
    preset = arguments.pop("preset", AUTO)
    if device == "auto":  # SB3 would read the tensors onto the GPU, whatever their size.
        device, arguments["_auto_device"] = "cpu", True
    try:
        model = sb3_load(sb3_zip, device=device, custom_objects=custom_objects, **arguments)
    except RuntimeError as error:
        if "critic" in arguments and "state_dict" in str(error):
            raise ValueError(f"critic={arguments['critic']!r} does not match the networks saved in {path}") from error
        raise
    if preset not in (AUTO, model.preset):
        raise ValueError(
            f"Expected preset={model.preset!r}, as saved, got {preset!r}: preset only sets the defaults of a new model"
        )
    if model.seed is None:
        model._reseed_unseeded_generators()
    elif model._last_obs is None or model.env is None:
        model.set_random_seed(arguments.get("seed"))
    return model


def _restore_policy(policy: Policy, contents: dict[str, Any]) -> None:
    if policy.dtype != getattr(th, contents["dtype"]):
        policy.to(getattr(th, contents["dtype"]))
    policy.rng = contents["predict_rng"]
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(name not in contents["frozen"])


def load_policy(path: Any) -> Policy:
    """Load the policy of a saved model onto the CPU, without the algorithm's class or an environment."""
    sb3_zip, _, contents = archive.read_archive(path)
    required_names = (
        "policy_class",
        "observation_space",
        "action_space",
        "policy_defaults",
        "policy_kwargs",
        "policy_role",
    )
    check_bytecode_version(path, sb3_zip, lambda name: name in required_names)
    with zipfile.ZipFile(sb3_zip) as zip_file:
        serialized_data = json.loads(zip_file.read("data"))
        weights = th.load(io.BytesIO(zip_file.read("policy.pth")), map_location="cpu", weights_only=True)
    data = json_to_data(json.dumps({name: serialized_data[name] for name in required_names}))
    policy_class, observation_space, action_space, defaults, policy_kwargs, role = (
        data[name] for name in required_names
    )
    policy = policy_class(observation_space, action_space, None, **{**defaults, **policy_kwargs, "role": role})
    _restore_policy(policy, contents)
    policy.load_state_dict(weights)
    policy.set_training_mode(False)
    return policy
