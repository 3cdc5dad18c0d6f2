"""Adapters for Gymnasium, EnvPool and SuperSuit vector environments, compared with ``DummyVecEnv``."""

import subprocess
import sys
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from helpers.models import (
    RandomObservationEnv,
    assert_same_policy,
    build_model,
    get_weights,
    make_box,
    make_image_space,
    parametrize_algorithms,
    save_and_load,
)
from numpy.testing import assert_allclose, assert_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.loop.action_masks import has_masks
from sb3_pg.loop.vector_envs import as_vec_env
from sb3_pg.loop.vector_envs.autoreset import RESET_STEP_KEY

N_ENVS = 3
parametrize_autoreset_modes = pytest.mark.parametrize("mode", list(AutoresetMode))


class InfoEnv(RandomObservationEnv):
    """Returns infos, and rewards that are exactly representable in float32."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"draw": int(self.np_random.integers(100)), **(options or {})}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"time": self.time, "nested": {"pair": np.full(2, self.time)}} if self.time % 2 else {}
        return observation, round(reward * 64) / 64, terminated, truncated, info


class SingleActionEnv(InfoEnv):
    """Allows one action, which changes at every step, and no action after the time limit."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(3))

    def action_masks(self):
        return (np.arange(3) == self.time % 3) & (self.time < self.max_episode_steps)

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class BatchedSimulator(VectorEnv):
    """A batched simulator with next-step autoreset. It ignores ``reset_mask``, and reuses its array."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, make_env=InfoEnv, n_envs=N_ENVS):
        self.sync_env, self.num_envs = SyncVectorEnv([make_env] * n_envs, copy=False), n_envs
        self.single_observation_space = self.sync_env.single_observation_space
        self.single_action_space = self.sync_env.single_action_space
        self.observation_space = batch_space(self.single_observation_space, n_envs)
        self.action_space = batch_space(self.single_action_space, n_envs)

    def reset(self, *, seed=None, options=None):
        return self.sync_env.reset(seed=seed)

    def step(self, actions):
        return self.sync_env.step(actions)


class CustomVectorWrapper(VectorWrapper):
    """A custom wrapper, whose episode state the adapter cannot know."""


def make_sync_vector_env(mode=AutoresetMode.NEXT_STEP, make_env=InfoEnv, **kwargs):
    return SyncVectorEnv([make_env] * N_ENVS, autoreset_mode=mode, **kwargs)


def make_reference_vec_env(make_env=InfoEnv, n_envs=N_ENVS):
    return DummyVecEnv([lambda: Monitor(make_env())] * n_envs)


def select_row(observations, i):
    if isinstance(observations, dict):
        return {key: component[i] for key, component in observations.items()}
    return tuple(component[i] for component in observations) if isinstance(observations, tuple) else observations[i]


def get_scripted_action(space, step_index):
    """Return the deterministic action for an environment's transition ``step_index``."""
    if isinstance(space, spaces.Discrete):
        return np.int64(step_index // 3 % space.n)
    return np.full(space.shape, np.sin(step_index), space.dtype)


def collect_trajectories(env, step_count=25, seed=3):
    """Collect the first ``step_count`` transitions of each sub-environment, with their observations and infos."""
    env.seed(seed)
    first = env.reset()
    trajectories = [[(select_row(first, i), deepcopy(env.reset_infos[i]))] for i in range(env.num_envs)]
    while min(map(len, trajectories)) <= step_count:
        observations, rewards, dones, infos = env.step(
            np.array([get_scripted_action(env.action_space, len(trajectory)) for trajectory in trajectories])
        )
        for i, (trajectory, info) in enumerate(zip(trajectories, infos, strict=True)):
            info.get("episode", {}).pop("t", None)
            post_reset_obs = (select_row(observations, i), deepcopy(env.reset_infos[i]))
            if info.get(RESET_STEP_KEY):
                assert dones[i] and rewards[i] == 0 and "episode" not in info
                trajectory[-1] = (*post_reset_obs, *trajectory[-1][2:])
            else:
                trajectory.append((*post_reset_obs, rewards[i], dones[i], info))
    return [trajectory[:step_count] for trajectory in trajectories]


def assert_matches_dummy_vec_env(env, make_env=InfoEnv):
    adapted = as_vec_env(env)
    assert_equal(
        collect_trajectories(adapted), collect_trajectories(make_reference_vec_env(make_env, adapted.num_envs))
    )
    adapted.close()


def has_reset_steps(env):
    env.reset()
    actions = np.array([get_scripted_action(env.action_space, 0)] * env.num_envs)
    return any(RESET_STEP_KEY in info for _ in range(40) for info in env.step(actions)[3])


@parametrize_autoreset_modes
@pytest.mark.parametrize(
    "space",
    [
        make_box(3),
        spaces.Discrete(5),
        make_image_space(6, 6, 3),
        spaces.Dict(a=make_box(2), b=spaces.Discrete(3)),
        spaces.Tuple([make_box(2), spaces.MultiBinary(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_steps_match_dummy_vec_env(mode, space):
    make_env = partial(InfoEnv, space)
    assert_matches_dummy_vec_env(make_sync_vector_env(mode, make_env, copy=False), make_env)
    assert not has_reset_steps(as_vec_env(make_sync_vector_env(mode, make_env)))


@parametrize_autoreset_modes
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_async_vector_env_steps_match_dummy_vec_env(mode, shared_memory):
    env = as_vec_env(
        AsyncVectorEnv([InfoEnv] * N_ENVS, shared_memory=shared_memory, copy=False, autoreset_mode=mode, context="fork")
    )
    assert not env.has_attr("missing")
    with pytest.raises(AttributeError, match="missing"):
        env.env_method("missing")
    assert_equal(collect_trajectories(env), collect_trajectories(make_reference_vec_env()))

    # An explicit reset after an episode's end must not be followed by an unmarked autoreset step.
    actions = np.zeros((N_ENVS, 2), np.float32)
    while not any("episode" in info for info in env.step(actions)[3]):
        pass
    env.reset()
    assert all(info.get(RESET_STEP_KEY) or info["time"] == 1 for info in env.step(actions)[3])
    env.close()


@parametrize_algorithms
@parametrize_autoreset_modes
def test_learned_weights_match_dummy_vec_env(algorithm, mode):
    model, expected = (
        build_model(algorithm, make_sync_vector_env(mode)).learn(120),
        build_model(algorithm, make_reference_vec_env()).learn(120),
    )
    assert_same_policy(model.policy, expected.policy)
    assert not np.array_equal(
        get_weights(model.policy), get_weights(build_model(algorithm, make_reference_vec_env()).policy)
    )


def test_set_env_and_load_accept_vector_env():
    def resume_training(make_env):
        model = build_model(ActorCritic, make_reference_vec_env())
        model.set_env(make_env())
        model.set_random_seed(1)
        return save_and_load(model.learn(30), make_env()).learn(30).policy

    assert_same_policy(resume_training(make_sync_vector_env), resume_training(make_reference_vec_env))


def test_images_are_transposed_to_channels_first():
    make_env = partial(InfoEnv, spaces.Dict(image=make_image_space(36, 36, 3), vector=make_box(2)))
    first, second = (
        build_model(ActorCritic, env, "MultiInputPolicy").learn(24)
        for env in (make_sync_vector_env(make_env=make_env), make_reference_vec_env(make_env))
    )
    assert first.observation_space["image"].shape == (3, 36, 36)
    assert_same_policy(first.policy, second.policy)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_vector_wrappers_match_single_env_wrappers(mode):
    def make_env():
        env = gym.wrappers.TransformObservation(InfoEnv(), np.sin, make_box(3))
        return gym.wrappers.ClipReward(gym.wrappers.ReshapeObservation(env, (3, 1)), -0.5, 0.5)

    def make_wrapped_env():
        env = gym.wrappers.vector.ReshapeObservation(
            gym.wrappers.vector.TransformObservation(make_sync_vector_env(mode), np.sin), (3, 1)
        )
        return gym.wrappers.vector.DictInfoToList(gym.wrappers.vector.ClipReward(env, -0.5, 0.5))

    assert_matches_dummy_vec_env(make_wrapped_env(), make_env)
    assert not has_reset_steps(as_vec_env(make_wrapped_env()))


@parametrize_autoreset_modes
@pytest.mark.parametrize("outer_wrapper", [lambda env: env, CustomVectorWrapper], ids=["alone", "under another"])
def test_record_episode_statistics_matches_monitor(mode, outer_wrapper):
    assert_matches_dummy_vec_env(outer_wrapper(gym.wrappers.vector.RecordEpisodeStatistics(make_sync_vector_env(mode))))


@parametrize_autoreset_modes
@pytest.mark.parametrize("recorder", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_episode_returns_are_reported_before_reward_scaling(mode, recorder):
    def make_env():
        return gym.wrappers.TransformReward(recorder(InfoEnv()), lambda reward: 2 * reward)

    assert_equal(
        collect_trajectories(as_vec_env(make_sync_vector_env(mode, make_env))),
        collect_trajectories(DummyVecEnv([make_env] * N_ENVS)),
    )


def test_normalizers_count_each_observation_and_reward_once():
    normalizer = gym.wrappers.vector.NormalizeObservation(make_sync_vector_env())
    scaler = gym.wrappers.vector.NormalizeReward(normalizer, gamma=0)
    env, reference_env = as_vec_env(scaler), make_reference_vec_env()
    env.seed(0), reference_env.seed(0), env.reset()
    all_observations, all_rewards, actions = list(reference_env.reset()), [], np.ones((N_ENVS, 2), np.float32)
    for _ in range(30):
        normalized = env.step(actions)[0]
        observations, rewards, dones, infos = reference_env.step(actions)
        all_observations += [*observations, *(infos[i]["terminal_observation"] for i in np.flatnonzero(dones))]
        all_rewards += list(rewards)
        expected = (observations - np.mean(all_observations, 0)) / np.std(all_observations, 0)
        assert_allclose(normalized[dones], expected[dones], atol=1e-3)
    assert_allclose(
        [normalizer.obs_rms.count, scaler.return_rms.count], [len(all_observations), len(all_rewards)], atol=1e-3
    )
    assert_allclose(scaler.return_rms.mean, np.mean(all_rewards), atol=1e-4)


def test_vectorized_cart_pole_matches_single_env():
    env = as_vec_env(gym.make_vec("CartPole-v1", 4, max_episode_steps=14))
    single_env, rng = gym.make("CartPole-v1").unwrapped, np.random.default_rng(0)
    env.seed(0)
    observations, episode_lengths, termination_flags = env.reset(), np.zeros(4, int), set()
    for _ in range(60):
        actions = rng.integers(2, size=4)
        post_reset_obs, rewards, dones, infos = env.step(actions)
        episode_lengths += 1
        for i, info in enumerate(infos):
            single_env.reset()
            single_env.state = observations[i].astype(float)
            expected, reward, terminated, _, _ = single_env.step(actions[i])
            assert_allclose(info.get("terminal_observation", post_reset_obs[i]), expected, atol=1e-5)
            assert (rewards[i], dones[i]) == (reward, terminated or episode_lengths[i] == 14)
            assert info["TimeLimit.truncated"] == (dones[i] and not terminated)
            if dones[i]:
                assert info["episode"]["r"] == info["episode"]["l"] == episode_lengths[i]
                assert np.abs(post_reset_obs[i]).max() <= 0.05
                termination_flags.add(terminated)
        observations, episode_lengths[dones] = post_reset_obs, 0
    assert termination_flags == {True, False}


def test_episode_statistics_are_logged():
    class LogRecorder(KVWriter, dict):
        def write(self, values, *_):
            self.update(values)

    model, log = build_model(ActorCritic, gym.make_vec("CartPole-v1", 4, max_episode_steps=5)), LogRecorder()
    model.set_logger(Logger(None, [log]))
    model.learn(40)
    assert log["rollout/ep_rew_mean"] == log["rollout/ep_len_mean"] == 5


@pytest.mark.parametrize(
    "make_env", [BatchedSimulator, lambda: CustomVectorWrapper(make_sync_vector_env())], ids=["simulator", "wrapper"]
)
def test_reset_step_is_marked_and_other_steps_match(make_env):
    assert has_reset_steps(as_vec_env(make_env()))
    assert_matches_dummy_vec_env(make_env())


def test_simultaneous_episode_ends_need_no_reset_step():
    def make_env():
        return gym.wrappers.TimeLimit(InfoEnv(max_episode_steps=None), 4)

    first, second = (
        build_model(ActorCritic, env).learn(60)
        for env in (BatchedSimulator(make_env), make_reference_vec_env(make_env))
    )
    assert_same_policy(first.policy, second.policy)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (REINFORCE, dict(n_episodes=3 * N_ENVS)),  # Several from each environment.
        (ActorCritic, dict(ent_coef=0.1)),
        (ActorCritic, dict(average_reward=True, critic="compatible")),
        (DPG, {}),
        (DPG, dict(critic="q")),
        (DPG, dict(buffer_size=60, learning_starts=10, batch_size=4)),
        (NPG, {}),
    ],
)
def test_reset_step_is_excluded_from_learning(algorithm, options):
    class ResetRewardWrapper(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, rewards + [5 * (RESET_STEP_KEY in info) for info in infos], dones, infos

    first, second = (
        build_model(algorithm, env, **options).learn(150)
        for env in (BatchedSimulator(), ResetRewardWrapper(as_vec_env(BatchedSimulator())))
    )
    assert_same_policy(first.policy, second.policy)


@pytest.mark.parametrize("make_env", [make_sync_vector_env, BatchedSimulator])
def test_frame_stack_matches_dummy_vec_env(make_env):
    assert_equal(
        collect_trajectories(VecFrameStack(as_vec_env(make_env()), 3)),
        collect_trajectories(VecFrameStack(make_reference_vec_env(), 3)),
    )


@pytest.mark.parametrize("make_env", [make_sync_vector_env, BatchedSimulator])
def test_evaluate_policy_matches_dummy_vec_env(make_env):
    model, results = build_model(ActorCritic), []
    for env in (as_vec_env(make_env()), make_reference_vec_env()):
        env.seed(0)
        results.append(sorted(zip(*evaluate_policy(model, env, 9, return_episode_rewards=True), strict=True)))
    assert results[0] == results[1]


def test_vec_normalize_and_eval_callback_match_dummy_vec_env():
    def train_and_evaluate(make_env):
        eval_env = VecNormalize(as_vec_env(make_env()), training=False)
        eval_env.seed(1)
        callback = EvalCallback(eval_env, eval_freq=10, n_eval_episodes=3, verbose=0)
        model = build_model(ActorCritic, VecNormalize(as_vec_env(make_env()))).learn(60, callback)
        return get_weights(model.policy), callback.last_mean_reward

    assert_equal(train_and_evaluate(make_sync_vector_env), train_and_evaluate(make_reference_vec_env))


class MaskedSimulator(BatchedSimulator):
    def action_masks(self):
        return np.array(self.sync_env.call("action_masks"))


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_sync_vector_env(make_env=SingleActionEnv),
        lambda: AsyncVectorEnv([SingleActionEnv] * N_ENVS, autoreset_mode=AutoresetMode.SAME_STEP, context="fork"),
        lambda: CustomVectorWrapper(MaskedSimulator(SingleActionEnv)),
    ],
    ids=["sync", "async", "simulator"],
)
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_action_masks_are_applied(make_env):
    model = build_model(ActorCritic, make_env()).learn(90)  # The environment asserts the mask.
    assert has_masks(model.get_env())
    model.get_env().close()


def test_adapter_forwards_attributes_options_and_rendering():
    env = as_vec_env(gym.wrappers.vector.ClipReward(make_sync_vector_env(), -1, 1))
    env.set_attr("max_episode_steps", 2, indices=1)
    assert env.get_attr("max_episode_steps") == [7, 2, 7]
    env.set_options({"level": 4})
    env.reset()
    assert [info["level"] for info in env.reset_infos] == [4] * N_ENVS
    assert env.env_method("render", indices=[2])[0].shape == (16, 16, 3)
    assert env.render().shape == (32, 32, 3)

    batched = as_vec_env(gym.make_vec("CartPole-v1", 2))
    batched.set_attr("gravity", 1.0)
    assert batched.get_attr("gravity") == [1.0, 1.0]
    with pytest.raises(ValueError, match="all 2 environments"):
        batched.set_attr("gravity", 2.0, indices=0)


def test_simulator_that_violates_vector_api_raises():
    class WrongRewardShapeSimulator(BatchedSimulator):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards[:1], *rest

    undeclared, no_final = BatchedSimulator(), BatchedSimulator()
    undeclared.sync_env = make_sync_vector_env(AutoresetMode.SAME_STEP)
    no_final.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    for env, message in [
        (WrongRewardShapeSimulator(), r"rewards of shape \(3,\), got \(1,\)"),
        (undeclared, "SAME_STEP"),
        (no_final, "final_obs"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_model(ActorCritic, env).learn(60)


def raise_attribute_error(*_):
    raise AttributeError("'Simulator' object has no attribute 'action_masks'")


def raise_not_implemented(*_):
    raise NotImplementedError


@pytest.mark.parametrize(
    "stubs",
    [
        dict(has_attr=raise_attribute_error),
        dict(has_attr=raise_not_implemented),
        *(
            dict(env_method=stub)
            for stub in (
                raise_attribute_error,
                raise_not_implemented,
                lambda _: None,
                lambda _: [],
                lambda _: [None] * N_ENVS,
            )
        ),
    ],
)
def test_stubbed_mask_methods_do_not_affect_training(stubs):
    make_env = partial(InfoEnv, action_space=spaces.Discrete(3))
    env = make_reference_vec_env(make_env)
    vars(env).update({"has_attr": lambda _: True, **stubs})
    assert_same_policy(
        build_model(ActorCritic, env).learn(30).policy,
        build_model(ActorCritic, make_reference_vec_env(make_env)).learn(30).policy,
    )


def test_exception_inside_action_masks_propagates():
    class FailingMaskEnv(SingleActionEnv):
        def action_masks(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        build_model(ActorCritic, make_reference_vec_env(FailingMaskEnv)).learn(3)


def test_optional_packages_are_not_imported():
    code = "import sys, sb3_pg.loop.vector_envs; assert not {'envpool', 'supersuit', 'pettingzoo'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def envpool():
    return pytest.importorskip("envpool")


class SinglePoolEnv(gym.Env):
    """Wraps a pool of size 1 as a ``gym.Env``. A pool seeds its environment i with ``seed + i``."""

    def __init__(self, pool):
        self.pool, self.observation_space, self.action_space = pool, pool.observation_space, pool.action_space

    def reset(self, *, seed=None, options=None):
        return select_row(self.pool.reset()[0], 0), {}

    def step(self, action):
        observations, rewards, terminated, truncated, _ = self.pool.step(np.array([action]))
        return select_row(observations, 0), float(rewards[0]), terminated[0], truncated[0], {}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "MiniGrid-Empty-Random-5x5-v0"])
@pytest.mark.parametrize(
    "wrap", [lambda pool: pool, gym.wrappers.vector.RecordEpisodeStatistics], ids=["bare", "wrapped"]
)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_training_matches_individual_envs(envpool, env_id, wrap):
    make_pool = partial(envpool.make_gymnasium, env_id, max_episode_steps=14, num_threads=1)
    dummy_vec_env = DummyVecEnv([lambda i=i: Monitor(SinglePoolEnv(make_pool(seed=5 + i))) for i in range(N_ENVS)])
    pool = wrap(make_pool(num_envs=N_ENVS, seed=5))
    model, expected = (
        build_model(ActorCritic, env, "LinearPolicy", seed=5).learn(150) for env in (pool, dummy_vec_env)
    )
    assert_same_policy(model.policy, expected.policy)
    assert_allclose(*([(info["r"], info["l"]) for info in run.ep_info_buffer] for run in (model, expected)), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_warns_that_seed_is_ignored(envpool):
    with pytest.warns(UserWarning, match="pass seed to envpool.make"):
        build_model(ActorCritic, envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=1), seed=2).learn(2)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_renders_all_envs(envpool):
    env = as_vec_env(envpool.make_gymnasium("CartPole-v1", num_envs=2, render_mode="rgb_array"))
    env.reset()
    first, second = env.get_images()
    assert_equal(env.render(), np.concatenate([first, second]))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_unsupported_envpool_configuration_raises(envpool):
    for pool, message in [
        (envpool.make_dm("CartPole-v1", num_envs=2), "make_gymnasium"),
        (envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), "batch_size=2"),
        (envpool.make_gymnasium("TicTacToe-v1", num_envs=2), "max_num_players=2"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_model(ActorCritic, pool)


@pytest.fixture
def make_game_env():
    """Provide a factory for a SuperSuit ``VecEnv`` of two games, which reward each agent for naming its coin."""
    supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class CoinGuessingEnv(pettingzoo.ParallelEnv):
        metadata, render_mode, possible_agents = {"name": "coins"}, None, ["a", "b"]

        def observation_space(self, agent):
            return make_box(1)

        def action_space(self, agent):
            return spaces.Discrete(2)

        def map_agents(self, make_supersuit_env):
            return {agent: make_supersuit_env() for agent in self.possible_agents}

        def sample_coins(self):
            self.coins = self.map_agents(lambda: self.rng.choice(np.float32([-1, 1]), 1))
            return self.coins

        def reset(self, seed=None, options=None):
            if seed is not None or not hasattr(self, "rng"):
                self.rng = np.random.default_rng(seed)
            self.agents, self.time = list(self.possible_agents), 0
            return self.sample_coins(), self.map_agents(dict)

        def step(self, actions):
            self.time += 1
            rewards = {agent: float(actions[agent] == (self.coins[agent][0] > 0)) for agent in self.agents}
            return (
                self.sample_coins(),
                rewards,
                self.map_agents(bool),
                self.map_agents(lambda: self.time == 5),
                self.map_agents(dict),
            )

    def make_supersuit_env(base_class="stable_baselines3"):
        return supersuit.concat_vec_envs_v1(
            supersuit.pettingzoo_env_to_vec_env_v1(CoinGuessingEnv()), 2, base_class=base_class
        )

    return make_supersuit_env


@pytest.mark.parametrize("seed", [None, 0])
def test_supersuit_env_reaches_optimal_return(make_game_env, seed):
    model = build_model(ActorCritic, make_game_env(), "LinearPolicy", seed=seed, gamma=0).learn(2000)
    assert evaluate_policy(model, model.get_env(), 8) == (5, 0)


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
def test_supersuit_env_is_seeded_under_wrappers(make_game_env):
    first, *others = (
        build_model(ActorCritic, env).learn(60)
        for env in (make_game_env(), VecMonitor(make_game_env()), make_game_env("gymnasium"))
    )
    for other in others:
        assert_same_policy(first.policy, other.policy)


def test_supersuit_env_reports_truncation(make_game_env):
    for trajectory in collect_trajectories(as_vec_env(make_game_env()), 11):
        infos = [step[-1] for step in trajectory[1:]]
        assert [info["TimeLimit.truncated"] for info in infos] == [False, False, False, False, True] * 2
        assert infos[4]["terminal_observation"] in make_box(1)
