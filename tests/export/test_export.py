"""Tests that exported policies match ``predict``, in a runtime without sb3_pg."""

import ast
import pickle
import runpy
import shutil
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from sb3_pg import DPG, NPG, ActorCritic, MlpPolicy
from sb3_pg.analysis import export_policy
from sb3_pg.cli.export import main
from sb3_pg.envs import History

BOX_SPACE = spaces.Box(np.float32([-1, 100, -0.01]), np.float32([1, 300, 0.03]))
ACTION_SPACE = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
SPECIAL_CHARACTER_KEYS = ["<b>x</b>", '"""\nraise SystemExit #', "=1+1", "it's {body} \\ é"]
MIXED_DICT_SPACE = spaces.Dict(
    dict(
        zip(
            SPECIAL_CHARACTER_KEYS,
            [BOX_SPACE, spaces.Discrete(4, start=2), spaces.MultiBinary(2), spaces.Box(0, 1, (2, 2))],
            strict=True,
        )
    )
)
DISCRETE_TUPLE_SPACE = spaces.Tuple([spaces.Discrete(5), spaces.MultiDiscrete([3, 4], start=[-1, 1])])


class SampledObservationEnv(gym.Env):
    """Returns random observations from any space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def randomize_actor(model):
    """Collect observation statistics, and randomize the actor's weights so that its actions vary."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has made no update")  # Only the observation statistics are needed.
        model.learn(40)
    th.manual_seed(0)
    with th.no_grad():
        for parameter in model.policy.actor.parameters():
            parameter.normal_(0, 0.7 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.05)
    return model


def build_model(algorithm, policy, observation_space, action_space, **policy_kwargs):
    return randomize_actor(
        algorithm(policy, SampledObservationEnv(observation_space, action_space), seed=0, policy_kwargs=policy_kwargs)
    )


def sample_observations(space, sample_count=1000):
    batch = gym.vector.utils.batch_space(space, sample_count)
    batch.seed(1)
    return batch.sample()


def assert_actions_equal(actions, expected):
    assert actions.shape == expected.shape and actions.dtype == expected.dtype
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-5)


def run_onnx(path, observations):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    if isinstance(observations, np.ndarray):
        return session.run(None, {"observation": observations})
    parts = observations.items() if isinstance(observations, dict) else enumerate(observations)
    return session.run(None, {f"observation_{key}": value for key, value in parts})


MODEL_CONFIGS = {
    "linear": (ActorCritic, "LinearPolicy", BOX_SPACE, ACTION_SPACE, {}),
    "tiles": (DPG, "LinearPolicy", BOX_SPACE, ACTION_SPACE, dict(features="tiles")),
    "hashed": (
        ActorCritic,
        "LinearPolicy",
        BOX_SPACE,
        spaces.Discrete(3),
        dict(features=dict(kind="tiles", max_size=97)),
    ),
    **{
        kind: (ActorCritic, "LinearPolicy", BOX_SPACE, ACTION_SPACE, dict(features=kind, std="state"))
        for kind in ("fourier", "rbf", "rff", "polynomial")
    },
    "tabular": (NPG, "LinearPolicy", DISCRETE_TUPLE_SPACE, spaces.Discrete(3, start=-1), dict(features="onehot")),
    "categorical": (NPG, "LinearPolicy", DISCRETE_TUPLE_SPACE, spaces.MultiBinary(3), {}),
    "mixed": (
        ActorCritic,
        "MultiInputPolicy",
        MIXED_DICT_SPACE,
        spaces.MultiDiscrete([[2], [3]], start=[[0], [5]]),
        {},
    ),
    "float64": (ActorCritic, "LinearPolicy", BOX_SPACE, spaces.Box(-3e38, 3e38, (), np.float64), dict(dtype="float64")),
    "integer": (ActorCritic, "MlpPolicy", BOX_SPACE, spaces.Box(-5, 5, (2, 2), np.int32), {}),
    "layer_norm": (
        DPG,
        "MlpPolicy",
        BOX_SPACE,
        ACTION_SPACE,
        dict(layer_norm=True, activation_fn="GELU", net_arch=[16, 8]),
    ),
    **{
        name: (ActorCritic, "MlpPolicy", BOX_SPACE, ACTION_SPACE, dict(activation_fn=name, net_arch=[16, 8]))
        for name in ("Tanh", "ReLU", "LeakyReLU", "ELU", "SiLU", "Sigmoid")
    },
}

NUMPY_ONLY_SCRIPT = """
import pickle, runpy, sys
sys.modules.update(dict.fromkeys(["torch", "sb3_pg", "gymnasium", "stable_baselines3", "scipy", "numba"]))
actions = {}
for name, batch in pickle.load(open("observations.pkl", "rb")).items():
    act = runpy.run_path(f"{name}.py")["act"]
    parts = batch.items() if isinstance(batch, dict) else ()
    first = {k: v[0] for k, v in parts} or (tuple(v[0] for v in batch) if isinstance(batch, tuple) else batch[0])
    actions[name] = act(batch), act(first)
pickle.dump(actions, open("actions.pkl", "wb"))
"""


@pytest.fixture(scope="module")
def models():
    return {name: build_model(*case[:4], **case[4]) for name, case in MODEL_CONFIGS.items()}


def test_numpy_exports_equal_predict_without_torch(models, tmp_path):
    observations = {name: sample_observations(model.observation_space) for name, model in models.items()}
    for name, model in models.items():
        export_policy(model, tmp_path / f"{name}.py")
    (tmp_path / "observations.pkl").write_bytes(pickle.dumps(observations))
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", NUMPY_ONLY_SCRIPT], cwd=tmp_path, check=True)
    for name, (batch, single) in pickle.loads((tmp_path / "actions.pkl").read_bytes()).items():
        expected = models[name].predict(observations[name], deterministic=True)[0]
        assert_actions_equal(batch, expected)
        assert single.shape == expected[0].shape
        np.testing.assert_allclose(single, expected[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["tiles", "mixed"])
def test_onnx_exports_equal_predict(models, name, tmp_path):
    pytest.importorskip("onnxscript")
    model, observations = models[name], sample_observations(models[name].observation_space)
    path = export_policy(model, tmp_path / "policy.onnx")
    assert_actions_equal(run_onnx(path, observations)[0], model.predict(observations, deterministic=True)[0])
    assert b"onnx_writer.py" not in path.read_bytes()


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 32)
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 5), nn.Softplus(), nn.Flatten())

    def forward(self, image):
        return self.layers(image)


def test_onnx_accepts_channels_first_and_channels_last_images(tmp_path):
    pytest.importorskip("onnxscript")
    space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    model = NPG(
        "CnnPolicy", SampledObservationEnv(space, ACTION_SPACE), policy_kwargs=dict(features_extractor_class=SmallCnn)
    )
    with pytest.raises(ValueError, match=r"features extractor; export to \.onnx"):
        export_policy(randomize_actor(model), tmp_path / "policy.py")
    path, images = export_policy(model, tmp_path / "policy.onnx"), sample_observations(space)
    expected = model.predict(images, deterministic=True)[0]
    assert_actions_equal(run_onnx(path, images)[0], expected)
    assert_actions_equal(run_onnx(path, images.transpose(0, 3, 1, 2).copy())[0], expected)
    assert run_onnx(path, images[:1])[0].shape == (1, 2)


def test_observation_keys_are_exported_as_string_literals(models, tmp_path):
    tree = ast.parse(export_policy(models["mixed"], tmp_path / "policy.py").read_text("ascii"))
    assert set(SPECIAL_CHARACTER_KEYS) <= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert "SystemExit" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_act_applies_masks_and_raises_for_invalid_observations(models, tmp_path):
    model, observations = models["tabular"], sample_observations(DISCRETE_TUPLE_SPACE)
    act = runpy.run_path(export_policy(model, tmp_path / "table.py"))["act"]
    masks = np.arange(3) != np.random.default_rng(0).integers(3, size=(1000, 1))
    assert_actions_equal(
        act(observations, masks), model.predict(observations, deterministic=True, action_masks=masks)[0]
    )
    for observation, message in [((5, [0, 1]), "values"), ((0, [0]), "shape"), ((np.nan, [0, 1]), "finite")]:
        with pytest.raises(ValueError, match=message):
            act(observation)


@pytest.mark.parametrize("suffix", [".py", ".onnx"])
def test_vec_normalize_is_included(suffix, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    env = VecNormalize(
        DummyVecEnv([lambda: SampledObservationEnv(MIXED_DICT_SPACE, ACTION_SPACE)]),
        norm_obs_keys=SPECIAL_CHARACTER_KEYS[:1],
        clip_obs=1.5,
    )
    model = randomize_actor(ActorCritic("LinearPolicy", env, seed=0))
    observations = sample_observations(MIXED_DICT_SPACE)
    path = export_policy(model, tmp_path / f"policy{suffix}")
    actions = runpy.run_path(path)["act"](observations) if suffix == ".py" else run_onnx(path, observations)[0]
    assert_actions_equal(actions, model.predict(env.normalize_obs(observations), deterministic=True)[0])


def test_vec_normalize_file_is_loaded_only_for_normalized_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = VecNormalize(DummyVecEnv([lambda: SampledObservationEnv(BOX_SPACE, ACTION_SPACE)]))
    observations = sample_observations(BOX_SPACE)
    normalized_model = randomize_actor(ActorCritic("LinearPolicy", env, seed=0))
    plain_model = build_model(ActorCritic, "LinearPolicy", BOX_SPACE, ACTION_SPACE)
    normalized_model.save("normalized"), plain_model.save("plain"), env.save("other.pkl")
    with pytest.raises(ValueError, match="--vec-normalize"):
        main(["normalized.zip", "--out", "policy.py"])

    def check_export(command_line, model, policy_obs):
        main([*command_line.split(), "--out", "policy.py"])
        assert_actions_equal(
            runpy.run_path("policy.py")["act"](observations), model.predict(policy_obs, deterministic=True)[0]
        )

    check_export("normalized --vec-normalize other.pkl", normalized_model, env.normalize_obs(observations))
    shutil.copy("other.pkl", "vecnormalize.pkl")
    check_export("normalized.zip", normalized_model, env.normalize_obs(observations))
    check_export("plain.zip", plain_model, observations)
    with pytest.raises(ValueError, match="model's observation space"):
        export_policy(NPG("LinearPolicy", "Pendulum-v1"), "policy.py", vec_normalize="other.pkl")
    with pytest.raises(ValueError, match="not a saved VecNormalize"):
        export_policy(plain_model, "policy.py", vec_normalize="plain.zip")


class RawObservationRecorder(gym.ObservationWrapper):
    """Stores the latest raw observation in ``raw_obs``."""

    def observation(self, observation):
        self.raw_obs = observation
        return observation


def make_recording_env(env, wrap_env=lambda env: env):
    """Return a vector environment with six-step episodes that records its raw observations."""
    env = gym.make(env) if isinstance(env, str) else env
    return DummyVecEnv([lambda: wrap_env(RawObservationRecorder(gym.wrappers.TimeLimit(env, 6)))])


class OnnxController:
    def __init__(self, path):
        self.session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def reset(self):
        self.memory = np.zeros((1, self.session.get_inputs()[-1].shape[1]))

    def act(self, observation):
        inputs = {"observation": np.array([observation]), "memory": self.memory}
        action, self.memory = self.session.run(["action", "next_memory"], inputs)
        return action[0]


def assert_export_matches_model(path, model, env):
    """Assert that the export on raw observations matches the model on wrapped observations, over several episodes."""
    controller = runpy.run_path(path)["Controller"]() if path.suffix == ".py" else OnnxController(path)
    env.seed(0)
    observation, dones, actions, expected = env.reset(), [True], [], []
    for _ in range(30):
        if dones[0]:
            controller.reset()
        actions.append(controller.act(env.get_attr("raw_obs")[0]))
        expected.append(model.predict(observation, deterministic=True)[0][0])
        observation, _, dones, _ = env.step(np.array(expected[-1:]))
    assert_actions_equal(np.array(actions), np.array(expected))


def add_history(env):
    return History(env, frames=3, traces=[0.5, 0.9], actions=True)


BOX_DICT_SPACE = spaces.Dict({"b": BOX_SPACE, "a": spaces.Box(0, 1, (2, 2))})
HISTORY_ENV_FACTORIES = {
    "history": lambda: make_recording_env(SampledObservationEnv(BOX_SPACE, ACTION_SPACE), add_history),
    "discrete": lambda: make_recording_env(
        SampledObservationEnv(spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1)), add_history
    ),
    "mixed": lambda: make_recording_env(
        SampledObservationEnv(MIXED_DICT_SPACE, spaces.MultiDiscrete([2, 3])), add_history
    ),
    "normalized history": lambda: VecNormalize(
        make_recording_env(SampledObservationEnv(BOX_SPACE, ACTION_SPACE), add_history)
    ),
    "stack": lambda: VecFrameStack(make_recording_env(SampledObservationEnv(BOX_SPACE, ACTION_SPACE)), 4),
    "stack of dicts": lambda: VecFrameStack(
        make_recording_env(SampledObservationEnv(BOX_DICT_SPACE, ACTION_SPACE)), 2, {"a": "first", "b": "last"}
    ),
    "stack of partly normalized dicts": lambda: VecFrameStack(
        VecNormalize(make_recording_env(SampledObservationEnv(BOX_DICT_SPACE, ACTION_SPACE)), norm_obs_keys=["b"]), 3
    ),
    "normalized, then stacked": lambda: VecFrameStack(
        VecNormalize(make_recording_env(SampledObservationEnv(BOX_SPACE, ACTION_SPACE)), clip_obs=1.5), 3
    ),
    "stacked, then normalized": lambda: VecNormalize(
        VecFrameStack(make_recording_env(SampledObservationEnv(BOX_SPACE, ACTION_SPACE)), 3)
    ),
    "images": lambda: VecFrameStack(
        make_recording_env(SampledObservationEnv(spaces.Box(0, 255, (9, 8, 3), np.uint8), ACTION_SPACE)), 2
    ),
}


@pytest.mark.parametrize(
    ("case", "suffix"),
    [*((case, ".py") for case in HISTORY_ENV_FACTORIES), ("discrete", ".onnx"), ("normalized, then stacked", ".onnx")],
)
def test_export_maintains_observation_history(case, suffix, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    model = randomize_actor(ActorCritic("LinearPolicy", HISTORY_ENV_FACTORIES[case](), seed=0))
    model.save(tmp_path / "model")
    if vec_normalize := model.get_vec_normalize_env():
        vec_normalize.training = False
        vec_normalize.save(tmp_path / "vecnormalize.pkl")
    path = export_policy(tmp_path / "model.zip", tmp_path / f"saved{suffix}")
    assert_export_matches_model(path, model, model.env)
    if suffix == ".py":
        for source in (model, ActorCritic.load(tmp_path / "model")):
            assert (
                export_policy(source, tmp_path / "other.py", vec_normalize=vec_normalize).read_text()
                == path.read_text()
            )


def test_act_accepts_stacked_observations(tmp_path):
    randomize_actor(NPG("LinearPolicy", HISTORY_ENV_FACTORIES["stack"](), n_steps=20, seed=0)).save(tmp_path / "model")
    model = NPG.load(tmp_path / "model")
    stacked = np.hstack([sample_observations(BOX_SPACE)] * 4)
    expected = model.predict(stacked, deterministic=True)[0]
    act = runpy.run_path(export_policy(model, tmp_path / "p.py"))["act"]
    assert_actions_equal(act(stacked), expected)
    with pytest.raises(ValueError, match="Controller"):
        act(sample_observations(BOX_SPACE))
    pytest.importorskip("onnxscript")
    assert_actions_equal(run_onnx(export_policy(model, tmp_path / "p.onnx"), stacked)[0], expected)


def test_wrapper_between_history_and_policy_raises(tmp_path):
    env = add_history(SampledObservationEnv(BOX_SPACE, ACTION_SPACE))
    model = NPG("LinearPolicy", gym.wrappers.TransformObservation(env, np.negative, env.observation_space))
    model.save(tmp_path / "model")
    for source in (model, tmp_path / "model.zip"):
        with pytest.raises(ValueError, match="TransformObservation"):
            export_policy(source, tmp_path / "policy.py")


def test_zoo_run_exports_include_normalization_and_history(sb3_pg_command, tmp_path):
    entry = "Pendulum-v1:\n  policy: LinearPolicy\n  n_timesteps: 300\n"
    extras = {
        "normalized": "  normalize: true\n  env_wrapper: [{gymnasium.wrappers.ClipReward: {min_reward: -9}}]\n",
        "stacked": "  normalize: true\n  frame_stack: 3\n",
        "history": "  env_wrapper: [{sb3_pg.envs.History: {frames: 2, traces: [0.9], actions: true}}]\n",
        "wrapped": "  frame_stack: 2\n  env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper\n",
    }
    for name, extra in extras.items():
        (tmp_path / f"{name}.yml").write_text(entry + extra)
    sb3_pg_command(*(f"train --algo ac --env Pendulum-v1 -conf {name}.yml -f {name} --eval-freq -1" for name in extras))
    sb3_pg_command("export normalized/ac/Pendulum-v1_1/Pendulum-v1.zip --out policy.py")
    run_directory = tmp_path / "normalized/ac/Pendulum-v1_1"
    env = VecNormalize.load(run_directory / "Pendulum-v1/vecnormalize.pkl", make_vec_env("Pendulum-v1"))
    observations = sample_observations(env.observation_space)
    expected = ActorCritic.load(run_directory / "Pendulum-v1.zip").predict(
        env.normalize_obs(observations), deterministic=True
    )[0]
    assert_actions_equal(runpy.run_path(tmp_path / "policy.py")["act"](observations), expected)
    for name in ("stacked", "history"):
        run_directory = tmp_path / name / "ac/Pendulum-v1_1"
        if name == "stacked":
            env = VecFrameStack(
                VecNormalize.load(run_directory / "Pendulum-v1/vecnormalize.pkl", make_recording_env("Pendulum-v1")), 3
            )
            env.venv.training = False
        else:
            env = make_recording_env("Pendulum-v1", lambda inner_env: History(inner_env, 2, [0.9], True))
        model = ActorCritic.load(run_directory / "Pendulum-v1.zip")
        assert_export_matches_model(
            export_policy(run_directory / "Pendulum-v1.zip", tmp_path / "policy.py"), model, env
        )
        model.save(run_directory / "best_model.zip", exclude=["_env_layers"])  # Only config.yml now records the stack.
        assert_export_matches_model(export_policy(run_directory / "best_model.zip", tmp_path / "policy.py"), model, env)
    with pytest.raises(ValueError, match=r"uses sb3_contrib\S+TimeFeatureWrapper"):
        export_policy(tmp_path / "wrapped/ac/Pendulum-v1_1/Pendulum-v1.zip", tmp_path / "wrapped.py")


class DoublingPolicy(MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return 2 * super()._predict(observation, deterministic)


class NegatingNPG(NPG):
    def predict(self, *args, **kwargs):
        return -super().predict(*args, **kwargs)[0], None


def test_unsupported_model_raises_and_preserves_existing_file(models, tmp_path):
    previous_contents = export_policy(models["linear"], tmp_path / "policy.py").read_bytes()
    A2C("MlpPolicy", "CartPole-v1").save(tmp_path / "a2c.zip")
    (tmp_path / "truncated.zip").write_bytes((tmp_path / "a2c.zip").read_bytes()[:500])
    invalid_models = {
        "Python function": build_model(NPG, "LinearPolicy", BOX_SPACE, ACTION_SPACE, features=lambda x: x),
        "layer Softplus": build_model(NPG, "MlpPolicy", BOX_SPACE, ACTION_SPACE, activation_fn="Softplus"),
        "overrides _predict": NPG(DoublingPolicy, "Pendulum-v1"),
        "differ from model.predict": build_model(NegatingNPG, "LinearPolicy", BOX_SPACE, ACTION_SPACE),
        "VecFrameStack": NPG("LinearPolicy", VecFrameStack(VecFrameStack(make_vec_env("Pendulum-v1"), 2), 2)),
        "not saved by sb3_pg": tmp_path / "a2c.zip",
        "damaged": tmp_path / "truncated.zip",
        "No such file": tmp_path / "missing.zip",
    }
    for message, model in invalid_models.items():
        with pytest.raises((ValueError, OSError), match=message):
            export_policy(model, tmp_path / "policy.py")
    assert (tmp_path / "policy.py").read_bytes() == previous_contents
    (tmp_path / "train.py").write_text("print('user code')")
    for name, message in [("train.py", "not a previous export"), ("policy.pt", r"\.py or \.onnx")]:
        with pytest.raises(ValueError, match=message):
            export_policy(models["linear"], tmp_path / name)
    assert (tmp_path / "train.py").read_text() == "print('user code')"
