"""Export of a policy to a standalone file, which is first validated against the model's ``predict``."""

import os
from pathlib import Path

import numpy as np

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.envs.history import HistorySpace
from sb3_pg.export.numpy_writer import build_numpy_export
from sb3_pg.export.onnx_writer import build_onnx_export
from sb3_pg.files import open_atomic_file
from sb3_pg.inference.history import get_start_values
from sb3_pg.inference.loading import ModelOrPath, VecNormalizeSource, load_trained_policy
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.limits import UNBOUNDED
from sb3_pg.policies import Policy
from sb3_pg.policies.actions import ActionCodec, BoxActions
from sb3_pg.policies.features import UserFeatures

_BUILDERS_BY_SUFFIX = {".py": build_numpy_export, ".onnx": build_onnx_export}


def export_policy(model: ModelOrPath, path: str | os.PathLike, *, vec_normalize: VecNormalizeSource = None) -> Path:
    """Write the deterministic policy as a file that maps the environment's raw observation to its action.

    :param model: A model, or the path of a saved one.
    :param path: Ends in ``.py``, for a module with ``act(observation)`` that needs only NumPy, or in ``.onnx``.
        For a policy with history, the module also has a class ``Controller``, which maintains that history.
    :param vec_normalize: The ``VecNormalize`` that the model was trained with, or its path. By default it is the one
        in the model's environment, or the one saved with the model. False omits it.
    :return: The path of the file.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in _BUILDERS_BY_SUFFIX:
        raise ValueError(f"path must end in .py or .onnx, got {path.name!r}")
    _check_output_path(path)
    trained_policy = load_trained_policy(model, vec_normalize)
    policy = trained_policy.policy
    _check_exportable(policy)
    if (
        suffix == ".onnx"
        and isinstance(model, PolicyGradient)
        and model.env is None
        and not isinstance(policy.observation_space, HistorySpace)
        and not (trained_policy.normalizes_frames and trained_policy.vec_normalize)
    ):
        # An ONNX graph has one signature. Like this model's ``predict``, it takes stacked frames.
        trained_policy.history = None
    contents, run_export = _BUILDERS_BY_SUFFIX[suffix](trained_policy)
    raw_obs = _sample_validation_obs(trained_policy)
    actual_batches = run_export(raw_obs)
    expected_actions = trained_policy.predict_actions(_add_history(trained_policy, raw_obs, actual_batches))
    expected_batches = policy.actions.split_batch(expected_actions)
    for part, actual, expected in zip(policy.actions.parts, actual_batches, expected_batches, strict=True):
        _check_actions_match(part.codec, actual, expected)
    with open_atomic_file(path) as file:
        file.write(contents)
    return path


def _check_output_path(path: Path) -> None:
    """Raise ``ValueError`` if ``path`` is a directory, or a Python file that is not a previous export."""
    if path.is_dir():
        raise ValueError(f"path must be a file, but {path} is a directory")
    if path.suffix.lower() == ".py" and path.exists() and path.stat().st_size:
        if b"exported by sb3_pg" not in path.read_bytes()[:200]:
            raise ValueError(f"{path} exists and is not a previous export. Choose another path, or delete the file.")


def _check_exportable(policy: Policy) -> None:
    """Raise ``ValueError`` if the actions of ``policy`` depend on user-defined Python code or non-finite weights."""
    if isinstance(policy.actor_features, UserFeatures):
        raise ValueError(
            "The policy's features are a Python function, which cannot be exported. Use built-in features."
        )
    for method_name in ("predict", "_predict"):
        if getattr(type(policy), method_name) is not getattr(Policy, method_name):
            raise ValueError(f"{type(policy).__name__} overrides {method_name}, so it cannot be exported")
    if not all(parameter.isfinite().all() for parameter in policy.actor.parameters()):
        raise ValueError("The actor's weights must be finite, but they contain NaN or infinity")


def _sample_validation_obs(trained_policy: TrainedPolicy) -> np.ndarray:
    """Sample up to 200 flat raw observations, from the training statistics where known and else from the bounds."""
    layout, rng = trained_policy.raw_layout, np.random.default_rng(0)
    shape = (max(2, min(200, 10**6 // trained_policy.policy.observations.width)), layout.width)
    (low, high), (mean, std) = layout.get_bounds(), trained_policy.get_raw_obs_statistics()
    is_bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    uniform_samples = rng.uniform(np.where(is_bounded, low, 0), np.where(is_bounded, high, 0), shape)
    fallback_samples = np.where(is_bounded, uniform_samples, rng.normal(size=shape))
    raw_obs = np.clip(np.where(np.isnan(mean), fallback_samples, mean + std * rng.normal(size=shape)), low, high)
    for part in layout.components:
        if not np.issubdtype(part.space.dtype, np.floating):
            raw_obs[:, part.columns] = np.rint(raw_obs[:, part.columns])
    return layout.flatten(layout.unflatten(raw_obs), np.dtype(np.float64))  # Rounds to the dtype of the space.


def _add_history(trained_policy: TrainedPolicy, raw_obs: np.ndarray, action_batches: list[np.ndarray]) -> np.ndarray:
    """Return the policy's flat observations for one episode of ``raw_obs``, and of each part of the actions."""
    if trained_policy.history is None:
        return raw_obs
    tables, signals = trained_policy.history.tables, raw_obs + get_start_values(trained_policy.raw_layout)
    flat_actions = np.hstack([batch.reshape(len(batch), -1) for batch in action_batches])
    state, previous_actions = tables.initial_state.copy(), [None, *flat_actions[:-1]]
    return np.array([tables.update_state(state, *step).copy() for step in zip(signals, previous_actions, strict=True)])


def _check_actions_match(codec: ActionCodec, actual: np.ndarray, expected: np.ndarray) -> None:
    """Raise ``ValueError`` unless the export's ``actual`` actions equal ``expected`` to within rounding."""
    if actual.shape != expected.shape:
        raise ValueError(f"No file was written: expected actions of shape {expected.shape}, got {actual.shape}")
    if isinstance(codec, BoxActions) and expected.dtype.kind == "f":
        scale = np.maximum(codec.half_range.reshape(expected.shape[1:]), np.abs(expected).max(axis=0))
        matches = np.abs(actual - expected) <= max(1e-4, 2 * np.finfo(expected.dtype).eps) * scale
        is_valid = matches.all()
    else:  # Rounding can change the argmax of nearly equal logits.
        matches = actual == expected
        is_valid = (~matches).mean() <= 0.01
    if not is_valid:
        raise ValueError(
            f"No file was written: {(~matches).sum()} of {matches.size} exported action values differ from "
            "model.predict"
        )
