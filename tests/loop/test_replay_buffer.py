"""DPG's default buffer has the shapes and the meaning of SB3's, and its compiled sampler reads what ``add`` stored."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import (
    RandomObservationEnv,
    build_model,
    get_weights,
    make_box,
    make_dummy_vec_env,
    make_image_space,
    save_and_load,
)
from helpers.scripted_env import ScriptedEnv
from stable_baselines3 import DDPG
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import save_to_pkl
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_pg import DPG

MIXED_SPACE = spaces.Dict(
    grid=make_box(2, 3), mode=spaces.Discrete(3, start=-1), bits=spaces.MultiBinary(2), z=make_box(1, dtype=np.float64)
)
SB3_SPACES = {
    "matrix": make_box(2, 3),
    "dict": MIXED_SPACE,
    "discrete": spaces.Discrete(4),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "int16": make_box(2, low=-900, high=900, dtype=np.int16),
    "image": make_image_space(1, 4, 5),
}
#: With these arguments, a minibatch contains the stored values unchanged.
RAW_KWARGS = dict(policy_kwargs={"normalize_observations": False}, normalize_reward=False, n_steps=1)


class SubclassedBuffer(ReplayBuffer):
    pass


class SubclassedDictBuffer(DictReplayBuffer):
    pass


class ActionReplayer(DDPG):
    """SB3's DDPG, which takes given actions instead of its own."""

    def _sample_action(self, *args):
        action = next(self.actions)
        return action, self.policy.scale_action(action)


class ActionRecorder(VecEnvWrapper):
    def __init__(self, venv):
        super().__init__(venv)
        self.actions = []

    def reset(self):
        return self.venv.reset()

    def step_async(self, actions):
        self.actions.append(actions.copy())
        self.venv.step_async(actions)

    def step_wait(self):
        return self.venv.step_wait()


def get_policy_name(space):
    return "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"


def get_subclass(space):
    return SubclassedDictBuffer if isinstance(space, (spaces.Dict, spaces.Tuple)) else SubclassedBuffer


def assert_same_as_ddpg(space, n_envs, wrap_env=lambda env: env, policy_kwargs=None, **kwargs):
    """Train DPG, and assert that DDPG fills its buffer identically when it takes the same actions."""
    env, ddpg_env = (make_dummy_vec_env(n_envs, observation_space=space) for _ in range(2))
    recorder, policy = ActionRecorder(env), get_policy_name(space)
    policy_kwargs = {"normalize_images": False, **(policy_kwargs or {})}
    model = build_model(DPG, wrap_env(recorder), policy, policy_kwargs, normalize_reward=False, **kwargs)
    model.learn(70 * n_envs)
    ddpg_kwargs = dict(buffer_size=60, learning_starts=1000, seed=0, policy_kwargs={"net_arch": []}, device="cpu")
    ddpg = ActionReplayer(policy, wrap_env(ddpg_env), **ddpg_kwargs, **kwargs)
    ddpg.actions = iter(recorder.actions)
    actual, expected = model.replay_buffer, ddpg.learn(70 * n_envs).replay_buffer
    assert type(actual) is type(expected) and (actual.pos, actual.size()) == (expected.pos, expected.size())
    assert expected.timeouts.any() == expected.handle_timeout_termination and (expected.dones > expected.timeouts).any()
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        arrays = [getattr(buffer, name, np.zeros(0)) for buffer in (actual, expected)]
        th.testing.assert_close(*arrays, atol=1e-5, rtol=1e-5, check_dtype=space.dtype != np.int16)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("space", SB3_SPACES.values(), ids=SB3_SPACES)
@pytest.mark.parametrize("is_subclass", [False, True])
def test_learn_fills_buffer_as_ddpg_does(space, n_envs, is_subclass):
    assert_same_as_ddpg(space, n_envs, replay_buffer_class=get_subclass(space) if is_subclass else None)


@pytest.mark.parametrize("space", [make_box(2, 3), spaces.Dict(a=make_box(2), b=make_box(1))], ids=["box", "dict"])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_buffer_under_vec_normalize_matches_ddpg(space, is_subclass):
    assert_same_as_ddpg(space, 2, VecNormalize, replay_buffer_class=get_subclass(space) if is_subclass else None)


@pytest.mark.parametrize("optimize_memory_usage", [False, True])
def test_buffer_without_timeout_handling_matches_ddpg(optimize_memory_usage):
    buffer_kwargs = {"handle_timeout_termination": False}
    assert_same_as_ddpg(make_box(3), 2, optimize_memory_usage=optimize_memory_usage, replay_buffer_kwargs=buffer_kwargs)


def test_unscaled_policy_stores_scaled_actions():
    assert_same_as_ddpg(make_box(3), 1, policy_kwargs={"scale_actions": False})


@pytest.mark.parametrize("is_subclass", [False, True])
@pytest.mark.parametrize("space", [make_box(), spaces.MultiDiscrete([[2, 3], [4, 5]]), make_box(2, low=0, dtype=bool)])
def test_spaces_that_sb3_cannot_store_are_converted(space, is_subclass):
    env = RandomObservationEnv(space, make_box(1, low=0, high=4, dtype=np.int64))
    buffer = (
        build_model(DPG, env, replay_buffer_class=SubclassedBuffer if is_subclass else None).learn(20).replay_buffer
    )
    assert all(space.contains(obs.reshape(space.shape).numpy().astype(space.dtype)) for obs in buffer.sample(9)[0])
    np.testing.assert_array_equal(np.rint(2 + 2 * buffer.actions[:20, 0]), env.action_history)


def stack_samples(space, count):
    samples = [space.sample() for _ in range(count)]
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return {str(key): np.array([sample[key] for sample in samples]) for key in keys}, samples
    return np.array(samples), samples


@pytest.mark.parametrize("is_subclass", [False, True])
@pytest.mark.parametrize("space", [make_box(2, 3), MIXED_SPACE, spaces.Tuple([spaces.Discrete(3), make_box(2)])])
def test_added_time_limit_is_bootstrapped_and_termination_is_not(space, is_subclass):
    """The reward is the environment's index. Environment 0 continues, 1 reaches a time limit and 2 terminates."""
    env, buffer_class = make_dummy_vec_env(3, observation_space=space), get_subclass(space) if is_subclass else None
    policy_kwargs = {"normalize_observations": False, "scale_actions": False}
    kwargs = RAW_KWARGS | dict(batch_size=100, replay_buffer_class=buffer_class, policy_kwargs=policy_kwargs)
    model = build_model(DPG, env, get_policy_name(space), **kwargs)
    (obs, obs_list), (next_obs, next_obs_list) = stack_samples(space, 3), stack_samples(space, 3)
    actions, infos = np.float32([[-2, 3], [0, 1], [2, 2]]), [{}, {"TimeLimit.truncated": True}, {}]
    model.replay_buffer.add(obs, next_obs, model.policy.scale_action(actions), np.arange(3), np.arange(3) > 0, infos)

    samples = model.replay_buffer.sample(100)
    assert model.replay_buffer.size() == 1 and th.equal(samples.dones, (samples.rewards == 2).float())
    if isinstance(space, spaces.Box):
        np.testing.assert_array_equal(samples.observations, obs[samples.rewards[:, 0].long()], strict=False)

    model.train(1)
    transition, storage = model.collector.transition, model.collector.replay
    indices = transition.reward.astype(int)
    assert set(indices) == {0, 1, 2}
    np.testing.assert_array_equal(transition.continues, indices != 2)
    np.testing.assert_allclose(transition.action, actions[indices], atol=1e-6)
    for sampled, added in ((storage.sampled_obs, obs_list), (storage.sampled_next_obs, next_obs_list)):
        rows = np.concatenate([model.policy.observations.flatten(item, np.float64) for item in added])
        np.testing.assert_array_equal(sampled, rows[indices])


@pytest.mark.parametrize("space", [make_box(2, 3), MIXED_SPACE])
def test_buffer_files_are_interchangeable_with_ddpg(space):
    env, policy = RandomObservationEnv(space), get_policy_name(space)
    model = build_model(DPG, env, policy).learn(20)
    ddpg = DDPG(policy, env, buffer_size=5, learning_starts=1000, policy_kwargs={"net_arch": []}, device="cpu")
    model.save_replay_buffer(file := io.BytesIO())
    ddpg.load_replay_buffer(io.BytesIO(file.getvalue()))
    ddpg.learn(15).save_replay_buffer(file := io.BytesIO())
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert model.learn(5).replay_buffer.size() == 40
    np.testing.assert_array_equal(model.replay_buffer.rewards[:35], ddpg.replay_buffer.rewards[:35])


def test_flat_buffer_of_earlier_release_is_converted():
    """Earlier releases stored zero-based flat observations, and actions in the policy's units."""
    space = spaces.Dict(grid=make_box(1, 2), mode=spaces.Discrete(3, start=5))
    flat_spaces = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-np.inf, np.inf, (2,), np.float64)
    flat_buffer = ReplayBuffer(8, *flat_spaces, "cpu", handle_timeout_termination=False)
    flat_buffer.add(np.array([[0.5, -1, 2]]), np.array([[0, 1, 0]]), np.array([[-2, 0.5]]), [7], [True], [{}])
    save_to_pkl(file := io.BytesIO(), flat_buffer)
    model = build_model(DPG, RandomObservationEnv(space), "MultiInputPolicy", {"scale_actions": False})
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    obs, action, next_obs, done, reward = model.replay_buffer.sample(1)[:5]
    assert {key: value.tolist() for key, value in obs.items()} == {"grid": [[[0.5, -1]]], "mode": [[7]]}
    assert {key: value.tolist() for key, value in next_obs.items()} == {"grid": [[[0, 1]]], "mode": [[5]]}
    assert (action.tolist(), done.item(), reward.item(), model.replay_buffer.size()) == ([[-1, 0]], 1, 7, 1)


def test_model_without_env_creates_buffer_on_access_and_trains_from_loaded_one(tmp_path):
    model = build_model(DPG).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = save_and_load(model)
    assert vars(loaded).get("replay_buffer") is None and loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "buffer")
    for trained in (model, loaded):
        trained.train(3)
    np.testing.assert_array_equal(get_weights(loaded.policy), get_weights(model.policy))


def create_five_step_env():
    return ScriptedEnv(5, lambda t, a: 10.0**t, lambda t: [t], make_box(1), terminates=False, truncates=True)


def test_discounts_of_n_step_buffer_enter_target():
    buffer_kwargs = dict(replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs=dict(n_steps=3))
    model = build_model(DPG, create_five_step_env(), gamma=0.5, batch_size=100, **RAW_KWARGS, **buffer_kwargs)
    batch = model.learn(15).collector.transition
    starts = batch.x[:, 0].astype(int)
    ends = np.minimum(starts + 3, 5)
    expected_rewards = [sum(0.5 ** (t - start) * 10.0**t for t in range(start, 5)[:3]) for start in starts]
    np.testing.assert_array_equal(batch.next_x[:, 0], ends)
    np.testing.assert_allclose(batch.reward, expected_rewards)
    np.testing.assert_allclose(0.5 * batch.continues, 0.5 ** (ends - starts))


@pytest.mark.parametrize("train_freq", [(2, "episode"), [2, "episode"], TrainFreq(2, TrainFrequencyUnit.EPISODE)])
def test_train_freq_in_episodes_updates_as_often_as_ddpg(train_freq):
    kwargs = dict(buffer_size=60, learning_starts=12, batch_size=2, gradient_steps=-1)
    ddpg = DDPG(
        "MlpPolicy", create_five_step_env(), train_freq=(2, "episode"), policy_kwargs={"net_arch": []}, **kwargs
    )
    model = build_model(DPG, create_five_step_env(), train_freq=train_freq, **kwargs).learn(27)
    assert model._n_updates == model.rule.update_count == 10
    resumed = save_and_load(model, model.env, force_reset=False)
    resumed.replay_buffer = model.replay_buffer
    assert resumed.learn(3, reset_num_timesteps=False)._n_updates == ddpg.learn(30)._n_updates == 20
