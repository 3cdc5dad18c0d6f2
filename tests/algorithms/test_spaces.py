"""Every supported observation and action space, with SB3's common wrappers."""

import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import (
    RandomObservationEnv,
    assert_same_policy,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    is_valid_action,
    make_box,
    make_dummy_vec_env,
    make_image_space,
    parametrize_algorithms,
    parametrize_stochastic_algorithms,
    save_and_load,
)
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common import vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import DPG, ActorCritic, MlpPolicy

FLOAT32_MAX = np.finfo(np.float32).max
OBSERVATION_SPACES = {
    "scalar": make_box(),
    "matrix": make_box(2, 3, dtype=np.float64),
    "integers": make_box(2, low=-5, high=5, dtype=np.int16),
    "unbounded": make_box(2, low=-np.inf, high=np.inf),
    "from 2": spaces.Discrete(19, start=2),
    "multi": spaces.MultiDiscrete([[2], [3]], start=[[-1], [4]]),
    "bits": spaces.MultiBinary([2, 2]),
    "image": make_image_space(5, 4, 3),
    "dict": spaces.Dict(a=make_box(2), b=spaces.Discrete(3, start=-1), c=spaces.MultiBinary(2)),
    "tuple": spaces.Tuple([spaces.Discrete(3, start=1), make_box(2)]),
}
BOX_ACTION_SPACES = {
    "scalar": make_box(),
    "matrix": make_box(5, 5, low=2, high=2.5),
    "float64": make_box(2, dtype=np.float64),
    "integers": make_box(2, low=-3, high=3, dtype=np.int32),
    "largest": make_box(2, low=-FLOAT32_MAX, high=FLOAT32_MAX),
}
DISCRETE_ACTION_SPACES = {
    "from -1": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2], [3]], start=[[5], [-4]]),
    "bits": spaces.MultiBinary([2, 2]),
}


def assert_trains_and_predicts(model, env, total_timesteps=30):
    """Assert that training changes the actor, and that ``predict`` accepts single and batched observations."""
    initial_weights = get_weights(model.policy.actor)
    model.learn(total_timesteps)
    assert (get_weights(model.policy.actor) != initial_weights).any()
    observation = env.reset(seed=0)[0]
    batch = gym.vector.utils.create_empty_array(env.observation_space, 2)
    batch = gym.vector.utils.concatenate(env.observation_space, [observation] * 2, batch)
    for deterministic in (False, True):
        action, actions = (
            model.predict(model_input, deterministic=deterministic)[0] for model_input in (observation, batch)
        )
        assert len(actions) == 2 and all(is_valid_action(a, env.action_space) for a in [action, *actions])
    np.testing.assert_allclose(actions[1], action, atol=1e-5)
    with th.no_grad():  # SB3's prediction path.
        torch_action = model.policy._predict(model.policy.obs_to_tensor(observation)[0], deterministic=True)[0].numpy()
    if model.policy.squash_output:
        torch_action = model.policy.unscale_action(torch_action)
    elif isinstance(env.action_space, spaces.Box):
        torch_action = torch_action.clip(env.action_space.low, env.action_space.high)
    np.testing.assert_allclose(torch_action, action, atol=1e-4 if action.dtype.kind == "f" else 0.5)


@parametrize_algorithms
@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_observation_space_trains_and_predicts(algorithm, name):
    for policy in ("LinearPolicy", "MultiInputPolicy" if name == "dict" else "MlpPolicy"):
        env = RandomObservationEnv(OBSERVATION_SPACES[name])
        assert_trains_and_predicts(build_model(algorithm, env, policy), env)


@parametrize_algorithms
@pytest.mark.parametrize("name", BOX_ACTION_SPACES)
def test_box_action_space_trains_and_predicts(algorithm, name):
    env = RandomObservationEnv(action_space=BOX_ACTION_SPACES[name])
    assert_trains_and_predicts(build_model(algorithm, env), env)


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("name", DISCRETE_ACTION_SPACES)
def test_discrete_action_space_trains_and_predicts(algorithm, name):
    env = RandomObservationEnv(action_space=DISCRETE_ACTION_SPACES[name])
    assert_trains_and_predicts(build_model(algorithm, env), env)


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_discrete_start_only_shifts_values(algorithm, policy):
    envs = [
        RandomObservationEnv(spaces.Discrete(19, start=observation_start), spaces.Discrete(3, start=action_start))
        for observation_start, action_start in [(0, 0), (2, -1)]
    ]
    shifted_env = gym.wrappers.TransformAction(envs[1], lambda action: action - 1, envs[0].action_space)
    shifted_env = gym.wrappers.TransformObservation(
        shifted_env, lambda observation: observation - 2, envs[0].observation_space
    )
    direct_env = RandomObservationEnv(envs[1].observation_space, envs[1].action_space)
    first, second = (build_model(algorithm, env, policy).learn(60) for env in (shifted_env, direct_env))
    assert_same_policy(first.policy, second.policy)
    assert set(np.ravel(direct_env.action_history)) == {-1, 0, 1}


@parametrize_algorithms
def test_unsupported_action_space_raises(algorithm):
    unsupported = [spaces.Text(3), spaces.Sequence(make_box(1))]
    for space in unsupported + (list(DISCRETE_ACTION_SPACES.values()) if algorithm is DPG else []):
        with pytest.raises(AssertionError, match=r"only supports.*Box"):
            build_model(algorithm, RandomObservationEnv(action_space=space))


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_blackjack_trains_and_predicts(algorithm, policy):
    assert_trains_and_predicts(build_model(algorithm, "Blackjack-v1", policy), gym.make("Blackjack-v1"))


@pytest.mark.parametrize(
    "container", [spaces.Tuple, lambda subspaces: spaces.Dict(dict(zip("ab", subspaces, strict=True)))]
)
def test_image_inside_composite_space_trains_and_predicts(container):
    env = RandomObservationEnv(container([make_image_space(36, 36, 1), spaces.Discrete(2)]))
    policy_kwargs = dict(features_extractor_kwargs=dict(cnn_output_dim=4))
    assert_trains_and_predicts(build_model(ActorCritic, env, "MultiInputPolicy", policy_kwargs), env, total_timesteps=3)


@parametrize_algorithms
@pytest.mark.parametrize("kind", ["tiles", "fourier", "rbf"])
def test_features_require_explicit_range_for_unbounded_space(algorithm, kind):
    unbounded = [RandomObservationEnv(make_box(2, low=-bound, high=bound)) for bound in (np.inf, FLOAT32_MAX)]
    for env in [*unbounded, vec_env.VecNormalize(make_dummy_vec_env(observation_space=make_box(2, low=5, high=6)))]:
        with pytest.raises(ValueError, match=r"range.*low=.*high="):
            build_model(algorithm, env, "LinearPolicy", dict(features=kind))
    policy_kwargs = dict(features=dict(kind=kind, low=-2, high=[2, 3]))
    assert_trains_and_predicts(build_model(algorithm, unbounded[0], "LinearPolicy", policy_kwargs), unbounded[0])


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (make_box(3), np.zeros(4), "shape"),
        (make_box(3), np.full(3, np.nan), "not finite"),
        (make_box(3), (np.zeros(3), {}), "reset"),
        (spaces.Discrete(19, start=2), 1, "outside"),
        (spaces.MultiBinary(2), [0, -9], "outside"),
        (spaces.Dict(a=make_box(1), b=make_box(1)), {"a": np.zeros(1)}, "components"),
    ],
)
def test_predict_error_describes_invalid_observation(space, observation, message):
    with pytest.raises(ValueError, match=message):
        build_model(ActorCritic, RandomObservationEnv(space), "LinearPolicy").predict(observation)


WRAPPERS = {
    "normalize": vec_env.VecNormalize,
    "stack": partial(vec_env.VecFrameStack, n_stack=2),
    "normalize, then stack": lambda env: vec_env.VecFrameStack(vec_env.VecNormalize(env), 2),
    "stack, then normalize": lambda env: vec_env.VecNormalize(vec_env.VecFrameStack(env, 2)),
}


@pytest.mark.parametrize("variant", ["reinforce", "ac", "dpg-gradient", "dpg-replay", "npg-network"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_training_works_under_vec_env_wrappers(variant, name):
    for space in (make_box(3), spaces.Dict(a=make_box(1), b=make_box(2))):
        env = vec_env.VecMonitor(WRAPPERS[name](vec_env.DummyVecEnv([partial(RandomObservationEnv, space)] * 2)))
        model = build_variant(variant, env, policy="MultiInputPolicy")
        initial_weights = get_weights(model.policy.actor)
        model.learn(50)
        assert (get_weights(model.policy.actor) != initial_weights).any() and len(model.ep_info_buffer) >= 4
        assert np.isfinite(evaluate_policy(model, env, 2)[0])


class ObservationRecorder(gym.ObservationWrapper):
    def observation(self, observation):
        vars(self).setdefault("observations", []).append(observation)
        return observation


@pytest.mark.parametrize(
    "space", [make_box(2, low=0, high=9), make_box(2, low=0, high=9, dtype=np.int64), make_image_space(4, 5, 1)]
)
def test_replay_stores_raw_transitions_under_vec_normalize(space):
    recorder = ObservationRecorder(RandomObservationEnv(space))
    env = vec_env.VecNormalize(vec_env.DummyVecEnv([lambda: recorder]), norm_obs=len(space.shape) == 1, clip_obs=1e6)
    buffer = build_variant("dpg-replay", env).learn(30).replay_buffer
    observations = np.array([np.moveaxis(observation, -1, 0) for observation in recorder.observations])
    index = 0
    for row in range(30):
        np.testing.assert_allclose(buffer.observations[row, 0], observations[index], atol=1e-3)
        np.testing.assert_allclose(buffer.next_observations[row, 0], observations[index + 1], atol=1e-3)
        index += 1 if np.allclose(buffer.observations[row + 1, 0], observations[index + 1], atol=1e-3) else 2
    assert index > 32


class IntegerFlagWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, int(terminated), int(truncated), info


@parametrize_algorithms
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="a fresh process takes seconds")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_subproc_vec_env_matches_dummy_vec_env(algorithm):
    env = vec_env.SubprocVecEnv([lambda: IntegerFlagWrapper(RandomObservationEnv())] * 2, start_method="fork")
    try:
        assert_same_run(build_model(algorithm, env).learn(60), build_model(algorithm, make_dummy_vec_env(2)).learn(60))
    finally:
        env.close()


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("stub", [lambda *_: None, lambda *_: (_ for _ in ()).throw(NotImplementedError())])
def test_vec_env_without_attribute_access_trains(algorithm, stub):
    env = vec_env.VecMonitor(vec_env.DummyVecEnv([partial(RandomObservationEnv, action_space=spaces.Discrete(2))]))
    env.get_attr = env.env_method = stub
    env.has_attr = partial(vec_env.VecEnv.has_attr, env)
    assert build_model(algorithm, env).learn(30)._n_updates


@parametrize_algorithms
def test_video_recorder_writes_file(algorithm, tmp_path):
    env = vec_env.VecVideoRecorder(make_dummy_vec_env(), str(tmp_path), lambda step: step == 0, video_length=5)
    build_model(algorithm, env).learn(20)
    env.close()
    (video,) = tmp_path.glob("*.mp4")
    assert video.stat().st_size > 0


class RotatingMaskEnv(RandomObservationEnv):
    """Masks one value of each action component. The masked value changes at every step."""

    def get_component_masks(self):
        return [np.arange(n) != self.time % n for n in self.sizes]

    def step(self, action):
        action_indices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(allowed[index] for allowed, index in zip(self.get_component_masks(), action_indices, strict=True))
        return super().step(action)


def make_masked_env(action_space, sizes):
    env = RotatingMaskEnv(action_space=action_space)
    env.sizes = sizes
    return ActionMasker(env, lambda env: np.concatenate(env.get_component_masks()))


@parametrize_stochastic_algorithms
@pytest.mark.parametrize(("name", "sizes"), [("from -1", [3]), ("multi", [2, 3]), ("bits", [2] * 4)])
def test_action_masks_apply_in_training_and_evaluation(algorithm, name, sizes):
    create_env = partial(
        make_dummy_vec_env, make_env=make_masked_env, action_space=DISCRETE_ACTION_SPACES[name], sizes=sizes
    )
    model = build_model(algorithm, create_env(2))
    initial_weights = get_weights(model.policy.actor)
    callback = MaskableEvalCallback(create_env(1), n_eval_episodes=2, eval_freq=10, deterministic=False, verbose=0)
    model.learn(60, callback)
    assert np.isfinite(
        [callback.last_mean_reward, evaluate_maskable_policy(save_and_load(model), create_env(2), 4)[0]]
    ).all()
    # If each component has one valid value, the log-probability is always 0, so the gradient is 0.
    assert (get_weights(model.policy.actor) != initial_weights).any() == (name != "bits")
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(np.zeros(3), action_masks=np.zeros(sum(sizes)))


def test_custom_predict_without_mask_support_raises():
    class CustomPredictPolicy(MlpPolicy):
        def _predict(self, observation, deterministic=False):
            return th.ones(len(observation), dtype=th.long)

    model = build_model(ActorCritic, RandomObservationEnv(action_space=spaces.Discrete(2)), CustomPredictPolicy)
    assert model.predict(np.zeros(3))[0] == 1
    with pytest.raises(ValueError, match="action_masks"):
        model.predict(np.zeros(3), action_masks=[True, False])
