"""``HerReplayBuffer`` and users' subclasses of SB3's buffers."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from helpers.models import RandomObservationEnv, assert_same_policy, build_model, make_box, save_and_load
from helpers.scripted_env import ScriptedEnv
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import DPG
from sb3_pg.envs import ReachEnv

RAW_KWARGS = dict(policy_kwargs={"normalize_observations": False}, normalize_reward=False)


class CountingGoalEnv(gym.Env):
    """The achieved goal is the timestep, and the desired goal is always −1. An episode is truncated after 4 steps."""

    observation_space = spaces.Dict(achieved_goal=make_box(1, high=4), desired_goal=make_box(1, high=4))
    action_space = make_box(1)

    def get_observation(self):
        return {"achieved_goal": np.float32([self.time]), "desired_goal": np.float32([-1])}

    def compute_reward(self, achieved_goal, desired_goal, infos):
        bonus = np.array([info.get("bonus", 0) for info in infos])
        return 10 * achieved_goal[:, 0] + desired_goal[:, 0] + bonus

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        self.time += 1
        return self.get_observation(), 10 * self.time - 1, False, self.time == 4, {"bonus": 100}


class RecordingBuffer(ReplayBuffer):
    """Records its calls, and replaces each sampled reward with ``reward``."""

    def __init__(self, *args, reward=0.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.reward, self.added_infos, self.sample_calls = reward, [], []

    def add(self, obs, next_obs, action, reward, done, infos):
        self.added_infos.append(infos)
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size, env=None):
        self.sample_calls.append((batch_size, env))
        samples = super().sample(batch_size, env)
        return samples._replace(rewards=samples.rewards * 0 + self.reward)


def build_her_model(env=None, buffer_kwargs=None, **kwargs):
    buffer_arguments = dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=buffer_kwargs)
    return build_model(DPG, env or CountingGoalEnv(), "MultiInputPolicy", **buffer_arguments, **kwargs)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "sb3_pg/Pendulum-v1"])
def test_overridden_methods_are_called_with_one_sample_call_per_phase(env_id):
    buffer_arguments = dict(replay_buffer_class=RecordingBuffer, replay_buffer_kwargs={"reward": 7})
    model = DPG("MlpPolicy", env_id, buffer_size=300, learning_starts=100, normalize_reward=False, **buffer_arguments)
    buffer = model.learn(200).replay_buffer
    assert buffer.sample_calls == [(32 * 64, None)] * 2 and model._n_updates == 64 and model.collector.is_native
    assert [infos[0]["TimeLimit.truncated"] for infos in buffer.added_infos] == [False] * 199 + [True]
    assert buffer.added_infos[-1][0]["episode"]["l"] == 200 and (model.collector.transition.reward == 7).all()


def test_each_sampled_row_is_used_once():
    class NumberingBuffer(ReplayBuffer):
        def sample(self, batch_size, env=None):
            samples = super().sample(batch_size, env)
            return samples._replace(rewards=np.arange(batch_size))

    model = build_model(DPG, replay_buffer_class=NumberingBuffer, gradient_steps=0, **RAW_KWARGS).learn(5)
    delegate, rewards = model.collector.delegate, []
    model.collector.replay.request_minibatches(3)
    for _ in range(3):
        delegate.write_minibatch()
        rewards.append(model.collector.replay.sampled_rewards[:, 0].tolist())
    assert rewards == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_method_assigned_on_stock_buffer_is_called():
    model, rewards = build_model(DPG).learn(12), []
    model.replay_buffer.add = lambda obs, next_obs, action, reward, done, infos: rewards.append(reward)
    assert model.learn(3, reset_num_timesteps=False).replay_buffer.size() == 12 and len(rewards) == 3


@pytest.mark.parametrize("is_stacked", [False, True])
def test_minibatch_is_normalized_once_under_vec_normalize(is_stacked):
    normalized_env = VecNormalize(DummyVecEnv([lambda: ScriptedEnv(-1, lambda t, a: 0.0, lambda t: [t], make_box(1))]))
    env = VecFrameStack(normalized_env, 1 + is_stacked) if is_stacked else normalized_env
    model = build_model(DPG, env, replay_buffer_class=RecordingBuffer, batch_size=300, **RAW_KWARGS).learn(11)
    assert model.replay_buffer.sample_calls == [(300, None if is_stacked else normalized_env)]
    expected = normalized_env.normalize_obs(np.arange(1.0, 12)[:, None])[:, 0]
    np.testing.assert_allclose(np.unique(model.collector.transition.next_x[:, -1]), expected, atol=1e-3)


def test_sample_with_wrong_row_count_raises():
    class ShortBuffer(ReplayBuffer):
        def sample(self, batch_size, env=None):
            return super().sample(batch_size - 1, env)

    with pytest.raises(ValueError, match=r"ShortBuffer.sample\(4\).*observations has 4 rows"):
        build_model(DPG, replay_buffer_class=ShortBuffer).learn(20)


@pytest.mark.parametrize("copy_info_dict", [False, True])
@pytest.mark.parametrize(
    ("strategy", "is_goal_allowed"),
    [("future", lambda t, goal: goal >= t), ("final", lambda t, goal: goal == 4), ("episode", lambda t, goal: True)],
)
def test_minibatch_has_relabelled_goals_and_rewards(strategy, is_goal_allowed, copy_info_dict):
    buffer_kwargs = dict(goal_selection_strategy=strategy, n_sampled_goal=3, copy_info_dict=copy_info_dict)
    env = DummyVecEnv([CountingGoalEnv] * 2)
    model = build_her_model(env, buffer_kwargs, batch_size=1000, gradient_steps=2, **RAW_KWARGS).learn(14)
    batch = model.collector.transition
    achieved, goals = batch.next_x.T
    is_relabelled = goals != -1
    assert is_relabelled.sum() == 750 and (batch.continues == 1).all()
    np.testing.assert_array_equal(batch.x, batch.next_x - [1, 0])
    np.testing.assert_array_equal(batch.reward, 10 * achieved + goals + 100 * copy_info_dict * is_relabelled)
    expected_pairs = {(t, goal) for t in range(1, 5) for goal in range(1, 5) if is_goal_allowed(t, goal)}
    assert set(map(tuple, batch.next_x[is_relabelled].tolist())) == expected_pairs


def test_relabelled_goals_stay_distinct_if_desired_goal_is_constant():
    model = build_her_model(batch_size=100).learn(20)
    assert len(np.unique(model.collector.transition.x[:, 1])) == 5


def test_updates_wait_for_first_finished_episode():
    model = build_her_model(learning_starts=0)
    with pytest.warns(UserWarning, match="no update.*first episode"):
        model.learn(3)
    assert model.learn(1, reset_num_timesteps=False)._n_updates == 1


def test_reset_by_learn_ends_unfinished_episode():
    buffer = build_her_model(learning_starts=0).learn(6).learn(4).replay_buffer
    assert buffer.ep_length[:10, 0].tolist() == [4] * 4 + [2] * 2 + [4] * 4 and buffer.timeouts[5, 0] == 1


def test_her_model_resumes_exactly_and_leaves_global_generator_unchanged(tmp_path):
    model = build_her_model(TimeLimit(ReachEnv(), 6), {"n_sampled_goal": 2}, train_freq=4, gradient_steps=3).learn(21)
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = save_and_load(model, deepcopy(model.env), force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    np.random.seed(0)
    for trained in (model, resumed):
        trained.learn(20, reset_num_timesteps=False)
    assert_same_policy(resumed.policy, model.policy)
    assert resumed.replay_buffer_kwargs == {"n_sampled_goal": 2} and resumed.replay_buffer.env is resumed.env
    assert np.random.random() == np.random.RandomState(0).random()
    with pytest.warns(UserWarning, match="will be truncated"):
        resumed.load_replay_buffer(tmp_path / "buffer")
    assert resumed.replay_buffer.ep_length[20, 0] == 3


def test_her_model_needs_env_only_for_training(tmp_path):
    model, observation = build_her_model().learn(12), CountingGoalEnv().reset()[0]
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = save_and_load(model)
    assert loaded.predict(observation, deterministic=True)[0] == model.predict(observation, deterministic=True)[0]
    loaded.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="set_env"):
        loaded.train(1)
    loaded.set_env(CountingGoalEnv())
    loaded.train(1)
    assert loaded._n_updates == model._n_updates + 1


class ScalarRewardEnv(CountingGoalEnv):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal)


class BranchingRewardEnv(CountingGoalEnv):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if achieved_goal == desired_goal else -1.0


GOAL_SPACE = CountingGoalEnv.observation_space
MISMATCHED_GOAL_SPACE = spaces.Dict(achieved_goal=make_box(2), desired_goal=make_box(3))
HER = dict(replay_buffer_class=HerReplayBuffer)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        (RandomObservationEnv(), HER, "Dict observation space with the keys"),
        (RandomObservationEnv(spaces.Dict(desired_goal=make_box(1))), HER, "achieved_goal"),
        (RandomObservationEnv(MISMATCHED_GOAL_SPACE), HER, r"one shape, got \(2,\) and \(3,\)"),
        (RandomObservationEnv(GOAL_SPACE), HER, "no attribute compute_reward"),
        (ScalarRewardEnv(), HER, "vectorized compute_reward"),
        (BranchingRewardEnv(), HER, "vectorized compute_reward.*ambiguous"),
        (CountingGoalEnv(), HER | {"replay_buffer_kwargs": {"goal_selection_strategy": "last"}}, "'future'.*'last'"),
        (CountingGoalEnv(), HER | {"replay_buffer_kwargs": {"n_sampled_goal": -1}}, "n_sampled_goal"),
        (CountingGoalEnv(), HER | {"replay_buffer_kwargs": {"online_sampling": True}}, "HerRep.*online_sampling"),
        (CountingGoalEnv(), HER | {"critic": "gradient"}, "replay_buffer_class needs critic='q'"),
        (CountingGoalEnv(), {"replay_buffer_class": ReplayBuffer}, "expected DictReplayBuffer"),
        (RandomObservationEnv(), {"replay_buffer_class": DictReplayBuffer}, "expected ReplayBuffer"),
        (RandomObservationEnv(), {"replay_buffer_class": RolloutBuffer}, "replay_buffer_class.*RolloutBuffer"),
        (RandomObservationEnv(), {"replay_buffer_class": "HerReplayBuffer"}, "replay_buffer_class must be a subclass"),
        (RandomObservationEnv(), {"replay_buffer_kwargs": [4]}, "replay_buffer_kwargs must be a dict"),
        (RandomObservationEnv(), {"optimize_memory_usage": True}, "handle_timeout_termination"),
        (RandomObservationEnv(), {"train_freq": (1, "rollout")}, "train_freq must be"),
    ],
)
def test_invalid_buffer_or_goal_env_raises_at_construction(env, kwargs, message):
    with pytest.raises(ValueError, match=message):
        build_model(
            DPG, env, "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy", **kwargs
        )


@pytest.mark.parametrize("option", [{"n_steps": 3}, {"replay_share": 0.5}])
def test_option_of_compiled_sampler_warns_with_custom_buffer(option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))} has no effect.*custom replay_buffer_class"):
        build_her_model(**option)
