"""Seeded trials that each pass one input with an invalid shape or value to a model.

As a script, it prints the outcomes as JSON. ``test_memory_safety.py`` runs it under ``NUMBA_BOUNDSCHECK=1``.
"""

import io
import json
import sys
import warnings

import gymnasium as gym
import numba
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper
from torch import nn

from helpers.models import REPLAY_KWARGS, RandomObservationEnv, build_model, get_weights, make_box, save_to_buffer
from sb3_pg import DPG, REINFORCE, ActorCritic, MlpPolicy
from sb3_pg.algorithms.serialization import archive
from sb3_pg.policies.approximators import make_approximator

EXTREME_VALUES = [-(10**9), -7, -1, 0, 0.5, 1, 3, 1000, 10**9, 1e30, np.inf, np.nan]
FEATURE_KINDS = ["raw", "tiles", "fourier", "rbf", "rff", "polynomial"]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def corrupt_array(rng, array):
    """Return a copy of ``array`` with a different axis length, a different number of axes, or extreme values."""
    array, corruption_mode = np.array(array), rng.integers(5)
    if corruption_mode < 2 and array.ndim:
        shape, axis = list(array.shape), rng.integers(array.ndim)
        shape[axis] = choose_item(rng, [0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis], 300])
        return np.resize(array, shape)
    if corruption_mode == 2:
        return choose_item(rng, [array[None], array[..., None], array.ravel(), array.T.copy()])
    return corrupt_values(rng, array)


def corrupt_values(rng, array):
    return np.where(
        rng.random(array.shape) < 0.5, np.array(choose_item(rng, EXTREME_VALUES)).astype(array.dtype), array
    )


class MaskedProbeEnv(RandomObservationEnv):
    def action_masks(self):
        return np.array([True, self.time % 2, True])


class CorruptingWrapper(gym.Wrapper):
    """Corrupts the element of each step's result at ``corrupted_index``, once that is set."""

    corrupted_index = rng = None

    def step(self, action):
        return tuple(
            corrupt_array(self.rng, value) if self.corrupted_index == k else value
            for k, value in enumerate(self.env.step(action))
        )


class CorruptingVecWrapper(VecEnvWrapper):
    corrupted_index = rng = None

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *arrays, infos = self.venv.step_wait()
        for info in infos if self.corrupted_index == 3 else ():
            info["terminal_observation"] = corrupt_array(self.rng, arrays[0][0])
        return *(
            corrupt_array(self.rng, array) if self.corrupted_index == k else array for k, array in enumerate(arrays)
        ), infos


def create_trained_model(rng, wrap_env=lambda env: env, algorithm=None, is_discrete=None, **policy_kwargs):
    """Create a random algorithm with dense or sparse features, and train it for 30 valid steps."""
    algorithm = algorithm or choose_item(rng, [ActorCritic, REINFORCE, DPG])
    is_discrete = algorithm is not DPG and (rng.random() < 0.5 if is_discrete is None else is_discrete)
    is_tabular = not policy_kwargs and rng.random() < 0.2
    observations, kind = (
        (spaces.MultiDiscrete([3, 4]), "raw") if is_tabular else (make_box(2), choose_item(rng, FEATURE_KINDS))
    )
    is_linear = kind == "tiles" or "action_features" in policy_kwargs or rng.random() < 0.3
    layer_kwargs = {} if is_linear else {"net_arch": [6, 5], "layer_norm": bool(rng.integers(2))}

    def create_env():
        return CorruptingWrapper(
            MaskedProbeEnv(observations, spaces.Discrete(3)) if is_discrete else RandomObservationEnv(observations)
        )

    env = wrap_env(DummyVecEnv([create_env] * choose_item(rng, [1, 2, 5])))
    algorithm_kwargs = REPLAY_KWARGS if algorithm is DPG else {}
    policy_kwargs = {"features": kind, **layer_kwargs, **policy_kwargs}
    policy = "LinearPolicy" if is_linear else "MlpPolicy"
    return build_model(algorithm, env, policy, policy_kwargs, **algorithm_kwargs).learn(30)


# Each trial creates a model, and returns a function that completes the corruption and returns the model.


def corrupt_env_step(rng):
    model = create_trained_model(rng)
    env = choose_item(rng, model.env.envs)
    env.rng, env.corrupted_index = rng, rng.integers(2)
    return lambda: model


def corrupt_vec_env_step(rng):
    model = create_trained_model(rng, CorruptingVecWrapper)
    model.env.rng, model.env.corrupted_index = rng, rng.integers(4)
    return lambda: model


def corrupt_action_masks(rng):
    model = create_trained_model(rng, algorithm=choose_item(rng, [ActorCritic, REINFORCE]), is_discrete=True)
    choose_item(rng, model.env.envs).unwrapped.action_masks = lambda: corrupt_array(rng, [True, False, True])
    return lambda: model


def corrupt_custom_features(rng):
    corruption_flag = []

    def compute_features(observation, action=1):
        return corrupt_array(rng, action * observation) if corruption_flag else action * observation

    name = choose_item(rng, ["features", "critic_features", "action_features"])
    model = create_trained_model(
        rng, algorithm=ActorCritic, is_discrete=True, **{"features": "raw", name: compute_features}
    )
    corruption_flag.append(True)
    return lambda: model


def create_random_layer(rng):
    input_size, output_size = (int(size) for size in rng.choice([0, 1, 2, 3, 5, 5, 6, 6, 40], 2))
    return choose_item(
        rng,
        [
            nn.Linear(input_size, output_size),
            nn.Linear(input_size, output_size, bias=False),
            nn.LayerNorm(input_size),
            nn.GELU(),
            nn.Identity(),
        ],
    )


def corrupt_custom_layers(rng):
    class CorruptedPolicy(MlpPolicy):
        def make_layers(self, inputs, hidden, outputs):
            layers = super().make_layers(inputs, hidden, outputs)
            layers[rng.integers(len(layers))] = create_random_layer(rng)
            return layers

    return lambda: build_model(
        choose_item(rng, [ActorCritic, REINFORCE]),
        RandomObservationEnv(action_space=choose_item(rng, [make_box(2), spaces.Discrete(3)])),
        CorruptedPolicy,
    )


def replace_layer(rng):
    model = create_trained_model(rng)
    network = choose_item(rng, [model.policy.actor, model.policy.critic])
    network[int(rng.integers(len(network)))] = create_random_layer(rng)
    return lambda: model


def replace_tensor(rng):
    model = create_trained_model(rng)
    name, tensor = choose_item(rng, [*model.policy.named_parameters(), *model.policy.named_buffers()])
    owner, _, field = name.rpartition(".")
    corrupted_tensor = th.from_numpy(corrupt_array(rng, tensor.detach().numpy()))
    if isinstance(tensor, nn.Parameter):
        corrupted_tensor = nn.Parameter(corrupted_tensor, requires_grad=bool(rng.integers(2)))
    setattr(model.policy.get_submodule(owner), field, corrupted_tensor)
    return lambda: model


def corrupt_state_dict(rng):
    model = create_trained_model(rng)
    state = model.policy.state_dict()
    name = choose_item(rng, [name for name in state if name.endswith("values")])
    state[name] = th.from_numpy(corrupt_values(rng, state[name].numpy()))
    return lambda: model.policy.load_state_dict(state) and model


def corrupt_saved_state(rng):
    model, file = create_trained_model(rng), io.BytesIO()
    contents, family, sections = archive.read_archive(save_to_buffer(model))
    name = choose_item(rng, sorted(sections["state"]))
    sections["state"][name] = corrupt_array(rng, sections["state"][name])
    archive.write_archive(file, contents, family, sections)
    return lambda: type(model).load(file, model.env, force_reset=False)


def corrupt_replay_buffer(rng):
    model = create_trained_model(rng, algorithm=DPG)
    name = choose_item(rng, ["observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos"])
    original_value = getattr(model.replay_buffer, name)
    setattr(
        model.replay_buffer,
        name,
        int(choose_item(rng, EXTREME_VALUES[:-3])) if name == "pos" else corrupt_array(rng, original_value),
    )
    return lambda: model


def corrupt_prediction_input(rng):
    model = create_trained_model(rng)
    observations = model._last_obs[: choose_item(rng, [0, 1, 5])]
    action_masks = np.ones((len(observations), 3)) if isinstance(model.action_space, spaces.Discrete) else None
    if rng.random() < 0.7:
        observations = corrupt_array(rng, observations)
    elif action_masks is not None:
        action_masks = corrupt_array(rng, action_masks)
    return lambda: model.predict(observations, action_masks=action_masks) and model


TRIALS = [
    *(
        corrupt_env_step,
        corrupt_vec_env_step,
        corrupt_action_masks,
        corrupt_custom_features,
        corrupt_custom_layers,
        replace_layer,
        replace_tensor,
    ),
    *(corrupt_state_dict, corrupt_saved_state, corrupt_replay_buffer, corrupt_prediction_input),
]


def run_trial(trial, seed):
    """Return the exception's type name and message, or ``"learned"`` and whether the weights are finite."""
    th.manual_seed(seed)
    get_corrupted_model = trial(np.random.default_rng(seed))
    try:
        model = get_corrupted_model().learn(40, reset_num_timesteps=False)
    except Exception as error:
        return type(error).__name__, str(error)[:200]
    return "learned", bool(np.isfinite(get_weights(model.policy)).all())


def detects_buffer_overrun():
    """Return whether a layer kernel raises ``IndexError`` for an undersized buffer that the tape does not validate."""
    y, tape = make_approximator(nn.Linear(8, 8), 8)(np.ones((4, 8)))
    try:
        tape.backward(y, np.zeros((1, 63), np.float32), False)
    except IndexError:
        return True
    return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    assert not numba.config.BOUNDSCHECK or detects_buffer_overrun()
    seeds = range(int(sys.argv[1]))
    print(json.dumps({trial.__name__: [run_trial(trial, seed) for seed in seeds] for trial in TRIALS}))
