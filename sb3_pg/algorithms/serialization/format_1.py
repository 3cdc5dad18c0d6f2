"""The migration from format 1, which sb3_pg 0.1.0 wrote, to format 2.

Format 1 stored the learning state under keys such as ``"adam/actor/0"``. Format 2 uses the names of the rule's fields.
Both store the weights and the statistics in the same way.
"""

import json
from typing import Any

import numpy as np

#: The algorithm name that format 1 recorded for every custom algorithm.
CUSTOM_ALGORITHM_NAME = "PolicyGradient"

_STEP_RULE_ROWS = {"sgd": (), "bounded": ("peak",), "adam": ("mean", "power")}
#: Maps a format 1 key to a format 2 key, or to one key for each element of the array.
_STATE_KEYS: dict[str, Any] = {
    "episode/return": "running_return",
    "episode/discount": "discount",
    "steps_since_training": "steps_since_training",
    "episodes_given": "episodes_given",
    "mean_return": ("rule.batches", "rule.mean_return"),
    "advantage_spread": ("rule.batches", "rule.usual_spread"),
    "lstd_matrix": "rule.earlier",
    "target/0": "rule.actor_target.lag",
    "target/1": "rule.critic_target.lag",
    "gtd/0": "rule.u.weights",
    "correction/phi/0": "rule.u_phi.weights",
    "correction/x/0": "rule.u_x.weights",
}
#: The options that format 1 lacked, with the values that reproduce its behaviour.
_NEW_OPTIONS: dict[str, dict[str, Any]] = {
    "REINFORCE": dict(restraint=0.0, normalize_advantage=False, horizon_baseline=False, full_rate_steps=None),
    "ActorCritic": {"restraint": 0.0},
    "DPG": dict(
        replay_share=1.0, restraint=0.0, policy_delay=1, target_policy_noise=0.0, target_noise_clip=0.5, warm_up_hold=1
    ),
    "NPG": {"critic_anchor": False, "std_weight": 1.0},
}
#: The format 2 state keys that a format 1 file may lack. They start at their initial values.
_ABSENT_KEYS = (
    *("age", "patience", "collector.quota", "has_terminated", "warm_up.held", "discount", "batch.values"),
    *("screen.count", "screen.readings.low", "screen.readings.high", "screen.rewards.low", "screen.rewards.high"),
    *("rule.batches", "rule.usual_spread", "rule.earlier", "rule.lowest_reward", "rule.highest_reward"),
    *("rule.explained", "rule.horizon", "rule.usual_advantage", "rule.usual_steps", "rule.updates"),
    *(f"rule.{name}.step_rule.count" for name in ("actor", "critic", "w")),
    *("rule.w.step_rule.mean", "rule.w.step_rule.power", "rule.w.step_rule.peak"),
)


def upgrade_model(algorithm_name: str, data_json: bytes, contents: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """Return the archive's ``data`` entry and the state file's contents in format 2."""
    data = json.loads(data_json)
    state = _upgrade_state(algorithm_name, data, contents.pop("memory"))
    if "steps_since_training" in state:
        state["trained"] = np.asarray(data["_n_updates"] > 0)
    batch = contents.pop("batch")
    if batch is not None:
        state.update({f"batch.{name}": column for name, column in batch.items()})
        state["screen.rewards.low"] = np.array([batch["rewards"].min(initial=0.0)])
        state["screen.rewards.high"] = np.array([batch["rewards"].max(initial=0.0)])
    # A custom algorithm of format 1 had no rule class, so the rule that replaces it may have any further fields.
    contents = {
        **contents,
        "state": state,
        "absent_keys": _ABSENT_KEYS,
        "has_no_rule": algorithm_name == CUSTOM_ALGORITHM_NAME,
    }
    return json.dumps(_upgrade_attributes(algorithm_name, data)).encode(), contents


def _upgrade_attributes(algorithm_name: str, data: dict[str, Any]) -> dict[str, Any]:
    data["policy_defaults"] = data.pop("_policy_arguments")
    data["policy_role"] = _infer_policy_role(algorithm_name, data.get("critic"))
    data.update(_NEW_OPTIONS.get(algorithm_name, {}), settling_steps=None)
    if algorithm_name == "DPG" and data["critic"] != "lstsq":
        data["n_steps"] = 1
    data.pop("_shared_rate", None)
    shares_learning_rate = data.get("critic_learning_rate") == "auto"
    data["_same_as"] = {"critic_learning_rate": "learning_rate"} if shares_learning_rate else {}
    return data


def _infer_policy_role(algorithm_name: str, critic: str | None) -> dict[str, bool]:
    if algorithm_name == "DPG":
        critic_flags = {"linear_critic": critic in ("gq", "lstsq"), "solved_critic": critic == "lstsq"}
        return {
            "deterministic": True,
            **critic_flags,
            "critic_reads_action": critic == "q",
            "slope": critic == "gradient",
        }
    if algorithm_name == "NPG":
        return dict.fromkeys(["linear_critic", "solved_critic"], critic == "lstsq")
    return {"linear_critic": critic == "gtd"} if algorithm_name == "ActorCritic" else {}


def _upgrade_state(algorithm_name: str, data: dict[str, Any], memory: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    auxiliary = "u" if algorithm_name == "ActorCritic" else "g" if data.get("critic") == "gradient" else "w"
    learners = {"auxiliary": auxiliary, "correction_phi": "u_phi", "correction_x": "u_x"}
    fields = {**_STATE_KEYS, "compatible/0": f"rule.{auxiliary}.weights"}
    state: dict[str, np.ndarray] = {}
    for name, array in memory.items():
        prefix, *components = name.split("/")
        if name in fields:
            field = fields[name]
            state.update(zip(field, array[:, None], strict=True) if isinstance(field, tuple) else {field: array})
        elif name == "ratio_sums":  # Format 1 decayed them after each batch, and format 2 before the next.
            state[name] = array / 0.99
        elif prefix in _STEP_RULE_ROWS and len(components) == 2:
            rows = {"count": array} if components[1] == "1" else dict(zip(_STEP_RULE_ROWS[prefix], array, strict=True))
            state.update(
                {f"rule.{learners.get(components[0], components[0])}.step_rule.{row}": rows[row] for row in rows}
            )
        elif prefix == "episode" and len(components) == 4:
            if components[3] == "0":  # Array "1" held the indices of the nonzero entries, which are recomputed.
                state.update(_upgrade_trace(components[2], data, array))
        else:  # The average reward, NPG's skipped updates, and the state of a custom algorithm.
            state[f"rule.{name.removeprefix('episode/')}"] = array
    return state


def _upgrade_trace(network: str, data: dict[str, Any], z: np.ndarray) -> dict[str, np.ndarray]:
    """Convert a trace. Format 1 decayed it at the end of a step, and format 2 does so at the start of the next."""
    decay = (1 if data.get("average_reward") else data["gamma"]) * data.get("trace_lambda", 1)
    field = {"actor": "z", "critic": "e" if data.get("critic") == "gtd" else "z_w"}.get(network, network)
    return {f"rule.{field}.data": z, f"rule.{field}.factors": np.full(len(z), 1 / decay if decay else 0.0)}
