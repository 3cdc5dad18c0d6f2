"""Isolates the compatibility tests from sb3_pg's internals.

Each ``get_`` function returns values under their format 2 keys. After a rename, translate to those keys here, and leave
the fixtures and the tests as they are.
"""

import json

import numpy as np

from sb3_pg.algorithms.serialization.format_2 import RENAMED_STATE_KEYS

from .support import flatten_optimizer_state


def get_learning_state(model):
    """Return the traces, step-rule state, baselines, target weights, observation ranges and unfinished batch."""
    state = model.collector.state_dict()
    renamed = {
        key.removesuffix(new_suffixes[0]) + old_suffix: value
        for key, value in state.items()
        for old_suffix, new_suffixes in RENAMED_STATE_KEYS.items()
        if f".{key}".endswith(f".{new_suffixes[0]}")
    }
    return {**state, **renamed}


def get_policy_state(policy):
    """Return the ``state_dict``, which packs a module's buffers as ``values``, and each of those buffers by name."""
    tensors = {**policy.state_dict(), **dict(policy.named_buffers())}
    tensors["normalizer.untouched"] = tensors.pop("normalizer.initial_actor_checksum")
    tensors["normalizer.values"] = tensors["normalizer.values"][: 2 * len(policy.normalizer.mean) + 5]
    return {key: tensor.detach().numpy() for key, tensor in tensors.items()}


def get_counters(model):
    return {name: getattr(model, name) for name in ("num_timesteps", "_n_updates", "_episode_num")}


def get_options(model):
    """Return the resolved scalar options, each encoded as JSON."""
    values = {name: getattr(model, name) for name in model.get_options()}
    return {name: json.dumps(value) for name, value in values.items() if isinstance(value, int | float | str | None)}


def get_runtime_state(model):
    """Return the generator states, the ``requires_grad`` flags, the last observation and the logged returns."""
    last_obs = model._last_obs if isinstance(model._last_obs, dict) else {"": model._last_obs}
    return {
        "rng": json.dumps(model.rng.bit_generator.state),
        "predict_rng": json.dumps(model.policy.rng.bit_generator.state),
        "requires_grad": [parameter.requires_grad for parameter in model.policy.parameters()],
        "last_episode_starts": model._last_episode_starts,
        "episode_returns": [info["r"] for info in model.ep_info_buffer],
        **{f"last_obs.{key}".rstrip("."): value for key, value in last_obs.items()},
    }


def get_optimizer_state(model):
    return {"state": flatten_optimizer_state(model.policy)} if model.policy.uses_optimizer else {}


def get_replay_state(model):
    """Return the replay buffer's arrays, with flat observations and only terminations as dones, and its write index."""
    if getattr(model, "replay_buffer", None) is None:
        return {}
    buffer, codec = model.replay_buffer, model.policy.observations
    state = {name: getattr(buffer, name) for name in ("actions", "rewards", "pos", "full")}
    for name in ("observations", "next_observations"):
        flat_obs = codec.flatten(getattr(buffer, name), model.policy.runtime().flat_dtype)
        state[name] = flat_obs.reshape(buffer.buffer_size, buffer.n_envs, -1)
    return {**state, "dones": buffer.dones * (1 - buffer.timeouts)}


def get_model_state(model):
    """Return a copy of every section of the model's state, keyed by ``section/key``."""
    sections = {
        "state": get_learning_state(model),
        "policy": get_policy_state(model.policy),
        "counters": get_counters(model),
        "options": get_options(model),
        "runtime": get_runtime_state(model),
        "optimizer": get_optimizer_state(model),
        "replay": get_replay_state(model),
    }
    return {f"{name}/{key}": np.array(value) for name, section in sections.items() for key, value in section.items()}


def load_example_class(source_path):
    """Return the algorithm class of the release's docs/extending.md, without running its training code."""
    definitions = source_path.read_text(encoding="utf-8").partition("\nmodel = ")[0]
    exec(compile(definitions, str(source_path), "exec"), namespace := {"__name__": "olpomdp"})
    return namespace["OLPOMDP"]
