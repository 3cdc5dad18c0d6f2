"""The migration from format 2, which sb3_pg 0.2.0 wrote, to format 3.

Format 3 renames state keys and one attribute. It also appends two buffers to the normalizer, which ``Normalizer``
migrates itself.
"""

import json
from collections.abc import Collection
from typing import Any

#: Maps the last components of a format 2 state key to those of each key that receives its value.
RENAMED_STATE_KEYS: dict[str, tuple[str, ...]] = {
    "age": ("actor_step_count",),
    "patience": ("actor_warmup_end_step",),
    "trained": ("has_trained_actor",),
    "warm_up.held": ("warmup_sampler.held_actions",),
    "episodes_given": ("episode_counts",),
    "ratio_sums": ("ratio_moments",),
    "collector.quota": ("batch_writer.episode_quota",),
    "batch.clock": ("batch.episode_times",),
    "screen.count": ("statistics.range_count",),
    "screen.readings.low": ("statistics.ranges.low", "statistics.ranges.minimum"),
    "screen.readings.high": ("statistics.ranges.high", "statistics.ranges.maximum"),
    "screen.rewards.low": ("reward_clipper.reward_range.low", "reward_clipper.reward_range.minimum"),
    "screen.rewards.high": ("reward_clipper.reward_range.high", "reward_clipper.reward_range.maximum"),
    "step_rule.mean": ("step_rule.exp_avg",),
    "step_rule.power": ("step_rule.exp_avg_sq",),
    "step_rule.peak": ("step_rule.max_abs_gradient",),
    "lag": ("weight_offset",),
    "rule.actor_intent.spread": ("rule.actor_step_size.mean_squared_norm",),
    "rule.actor_intent.count": ("rule.actor_step_size.count",),
    "rule.critic_intent.spread": ("rule.critic_step_size.mean_squared_norm",),
    "rule.critic_intent.count": ("rule.critic_step_size.count",),
    "rule.usual.mean_square": ("rule.error_normalizer.mean_square",),
    "rule.usual.score_square": ("rule.error_normalizer.score_square",),
    "rule.usual.count": ("rule.error_normalizer.count",),
    "rule.usual_steps": ("rule.scaling.mean_batch_size",),
    "rule.usual_advantage": ("rule.scaling.mean_abs_advantage",),
    "rule.usual_spread": ("rule.mean_advantage_std",),
    "rule.explained": ("rule.explained_variance",),
    "rule.batches": ("rule.batch_count",),
    "rule.earlier": ("rule.lstd_matrix",),
    "rule.updates": ("rule.update_count",),
}
#: The state keys that format 3 adds. They keep their initial values.
NEW_STATE_KEYS = ("episodes_since_training",)


def rename_state_key(key: str, current_keys: Collection[str]) -> list[str]:
    """Return the keys that receive the value of a format 2 key.

    A key that is one of ``current_keys`` is kept, since a user's rule may have a field with one of the old names.
    """
    for old_suffix, new_suffixes in () if key in current_keys else RENAMED_STATE_KEYS.items():
        if f".{key}".endswith(f".{old_suffix}"):
            return [key.removesuffix(old_suffix) + suffix for suffix in new_suffixes]
    return [key]


def upgrade_state(contents: dict[str, Any], current_keys: Collection[str]) -> dict[str, Any]:
    """Return the contents of a format 2 state file with the state keys of format 3."""
    state = {new: value for key, value in contents["state"].items() for new in rename_state_key(key, current_keys)}
    absent_keys = [new for key in contents.get("absent_keys", ()) for new in rename_state_key(key, current_keys)]
    return {**contents, "state": state, "absent_keys": [*absent_keys, *NEW_STATE_KEYS]}


def upgrade_attributes(data_json: bytes) -> bytes:
    """Return the archive's ``data`` entry with the attribute names of format 3."""
    data = json.loads(data_json)
    if "_same_as" in data:
        data["_linked_options"] = data.pop("_same_as")
    return json.dumps(data).encode()
