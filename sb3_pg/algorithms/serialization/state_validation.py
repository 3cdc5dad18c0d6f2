"""Checks a saved learning state against the state of the model that receives it, so that nothing is reset silently."""

from collections.abc import Collection

import numpy as np


def validate_state(
    saved: dict[str, np.ndarray],
    expected: dict[str, np.ndarray],
    env_counts: tuple[int, int],
    absent_keys: Collection[str] = (),
    allows_new_shapes: bool = False,
    allows_new_fields: bool = False,
) -> None:
    """Raise a ``ValueError`` that names the first key which is missing, has another shape, or would be lost.

    :param saved: The state from the file.
    :param expected: The initial state of the loading model.
    :param env_counts: The number of environments of each. Per-environment state restarts if they differ.
    :param absent_keys: The keys that the file's format lacks. They keep their initial values.
    :param allows_new_shapes: Whether an argument of ``load`` may have resized a field of the rule.
    :param allows_new_fields: Whether an argument of ``load`` may have selected a rule with other fields.
    """
    # The order of a sparse trace's nonzero entries depends on the back end, and can be recomputed.
    for key in sorted(key for key in {*saved, *expected} if not key.endswith(".live")):
        if key not in saved:
            if not (allows_new_fields or key in absent_keys):
                raise ValueError(f"The saved state has no key {key!r}, which this model needs")
        elif key not in expected:
            if saved[key].any() and not (allows_new_fields or key in absent_keys):
                raise ValueError(f"The saved state has the key {key!r}, for which this model has no field")
        elif not (allows_new_shapes and key.startswith("rule.")):
            shape, expected_shape = saved[key].shape, expected[key].shape
            if key.startswith("batch.") and key != "batch.episode_times":
                expected_shape = (len(saved.get("batch.rewards", ())), *expected_shape[1:])
            is_per_env = shape[:1] + expected_shape[:1] == env_counts and shape[1:] == expected_shape[1:]
            if shape != expected_shape and not is_per_env and {shape, expected_shape} != {(), (1,)}:
                raise ValueError(f"Expected the saved state {key!r} to have shape {expected_shape}, got {shape}")
