"""Functions and saved models as controllers, and the episode that is recorded for each algorithm and controller."""

import json
import sys
from pathlib import Path
from zipfile import ZipFile

import gymnasium as gym
import numpy as np
import pytest
from helpers.synthetic_algorithm import ActionRewardEnv, make_synthetic_variant, sample_seed_noise
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_pg import ActorCritic
from sb3_pg.compare.records import EVAL_SEED
from sb3_pg.compare.reporting import figures
from sb3_pg.envs import History

START_VALUES = [ActionRewardEnv().reset(seed=EVAL_SEED + i)[0][0] for i in range(2)]


def return_first_observation(observation):
    return observation[0]


class CountingController:
    """Return the actions 1, 2, 3 in each episode, provided that ``reset`` is called."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return [self.count]


def test_controllers_are_scored_and_drawn_on_evaluation_start_states(run_small_comparison, tmp_path, monkeypatch):
    drawn_episodes, draw = {}, figures.draw_episodes
    monkeypatch.setattr(
        figures,
        "draw_episodes",
        lambda episodes, **options: drawn_episodes.update(episodes) or draw(episodes, **options),
    )
    (tmp_path / "exported.py").write_text("def act(observation): return -4")
    controllers = {
        "echo": return_first_observation,
        "class": CountingController,
        "object": CountingController(),
        "file": tmp_path / "exported.py",
    }
    result = run_small_comparison(
        {"dial": make_synthetic_variant(noise=3.0)}, controllers=controllers, seeds=5, draw_figures=True
    )
    assert result.summary.iqm[1:].tolist() == pytest.approx([np.mean(START_VALUES), 2, 2, -4])

    scores = np.array([3 * sample_seed_noise([1000 * k, 2]) for k in range(5)])
    probabilities = result.pairwise.set_index(["algo", "other"]).probability
    assert probabilities["dial", "class"] == pytest.approx((scores > 2).mean()) == 1 - probabilities["class", "dial"]
    assert list(drawn_episodes) == ["dial", *controllers] and (tmp_path / "out" / "pay_episode.pdf").exists()
    assert drawn_episodes["dial"].actions.ravel().tolist() == pytest.approx([np.median(scores)] * 3)
    for episode in drawn_episodes.values():
        assert episode.observations.tolist() == [[START_VALUES[0], step] for step in range(4)]


@pytest.mark.parametrize("algo", ["a2c", "td3", "npg"])
@pytest.mark.filterwarnings("default:.*has made no update")
def test_saved_model_reproduces_its_score_under_its_wrappers(run_small_comparison, tmp_path, algo):
    first = run_small_comparison(
        {"it": (algo, {"frame_stack": 2, "normalize": True})} if algo != "td3" else {"it": algo},
        seeds=1,
        n_timesteps=12,
    )
    (path,) = (tmp_path / "out").rglob("pay.zip")
    second = run_small_comparison(
        {"dial": make_synthetic_variant()}, controllers=[path], seeds=1, out=tmp_path / "second"
    )
    assert second.summary.iqm[1] == pytest.approx(first.summary.iqm[0], abs=1e-4)


def test_normalized_model_requires_and_uses_its_vecnormalize(run_small_comparison, tmp_path):
    env = VecNormalize(DummyVecEnv([ActionRewardEnv]))
    model = A2C("MlpPolicy", env, seed=0, device="cpu").learn(10)
    normalized_obs = env.normalize_obs(np.float32([[start, step] for start in START_VALUES for step in range(3)]))
    expected = model.predict(normalized_obs, deterministic=True)[0].mean()
    model.save(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="behind a VecNormalize"):
        run_small_comparison({"dial": make_synthetic_variant()}, controllers=[tmp_path / "model.zip"])
    env.save(tmp_path / "vecnormalize.pkl")
    result = run_small_comparison(
        {"dial": make_synthetic_variant()}, controllers=[model, tmp_path / "model.zip"], seeds=1
    )
    assert result.summary.iqm[1:].tolist() == pytest.approx([expected] * 2, abs=1e-6)


@pytest.mark.parametrize("algorithm, policy", [(ActorCritic, "LinearPolicy"), (A2C, "MlpPolicy")])
def test_model_trained_with_history_gets_its_history_wrapper(run_small_comparison, tmp_path, algorithm, policy):
    env = History(ActionRewardEnv(), frames=2, traces=[0.5], actions=True)
    model = algorithm(policy, env, seed=0, device="cpu").learn(30)
    model.save(tmp_path / "model.zip")
    total = 0.0
    for i in range(2):
        observation = env.reset(seed=EVAL_SEED + i)[0]
        for _ in range(3):
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
            total += reward
    result = run_small_comparison(
        {"dial": make_synthetic_variant()}, controllers=[model, tmp_path / "model.zip"], seeds=1
    )
    assert total and result.summary.iqm[1:].tolist() == pytest.approx([total / 2] * 2, rel=1e-4)


@pytest.mark.parametrize(
    "make_env",
    [lambda: History(ActionRewardEnv(), frames=2), lambda: VecFrameStack(DummyVecEnv([ActionRewardEnv]), 2)],
    ids=["history", "frame stack"],
)
def test_model_with_past_observations_follows_deterministic_option(run_small_comparison, make_env):
    model = ActorCritic("LinearPolicy", make_env(), seed=0)  # Its mean action is 0.
    deterministic, sampled = (
        run_small_comparison(
            {"dial": make_synthetic_variant()}, controllers=[model], seeds=1, deterministic=flag
        ).summary.iqm[1]
        for flag in (True, False)
    )
    assert deterministic == 0 != sampled


def test_model_with_schedule_from_other_python_version_is_scored(run_small_comparison, tmp_path):
    model = A2C("MlpPolicy", ActionRewardEnv(), seed=0, device="cpu")
    model.save(tmp_path / "new.zip")
    released = ZipFile(Path(__file__).parents[1] / "compatibility" / "format_1" / "own" / "lambdas.zip")
    with released, ZipFile(tmp_path / "new.zip") as new, ZipFile(tmp_path / "old.zip", "w") as old:
        data = json.loads(new.read("data")) | {"learning_rate": json.loads(released.read("data"))["learning_rate"]}
        replaced = {"data": json.dumps(data), "system_info.txt": released.read("system_info.txt")}
        for name in new.namelist():
            old.writestr(name, replaced.get(name) or new.read(name))
    scores = run_small_comparison(
        {"dial": make_synthetic_variant()}, controllers=[model, tmp_path / "old.zip"], seeds=1
    ).summary.iqm
    assert scores[1] == scores[2] != 0


def test_factory_history_is_hidden_from_functions_and_figures(run_small_comparison, monkeypatch):
    def make_history_env():
        return History(ActionRewardEnv(), frames=3)

    def unpack_two_signals(observation):
        start, _ = observation
        return start

    drawn_episodes = {}
    monkeypatch.setattr(
        figures, "draw_figures", lambda tables, experiments, episodes: drawn_episodes.update(episodes) or {}
    )
    controllers = [unpack_two_signals, A2C("MlpPolicy", make_history_env(), device="cpu")]
    result = run_small_comparison(
        {"dial": make_synthetic_variant()},
        {"pay": make_history_env},
        controllers=controllers,
        seeds=1,
        draw_figures=True,
    )
    assert result.summary.iqm[1] == pytest.approx(np.mean(START_VALUES)) and list(drawn_episodes) == [
        "dial",
        "unpack_two_signals",
        "A2C",
    ]
    for episode in drawn_episodes.values():
        assert episode.observations.tolist() == [[START_VALUES[0], step] for step in range(4)]


def test_editing_controller_does_not_invalidate_runs(run_small_comparison, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for action in (1, 2):
        (tmp_path / "my_pid.py").write_text(f"def pid(observation): return {action}")
        assert run_small_comparison(
            {"dial": make_synthetic_variant()}, controllers=["my_pid:pid"], seeds=1
        ).summary.iqm[1] == pytest.approx(action)
        del sys.modules["my_pid"]
    assert "1 already done, 0 to do" in capsys.readouterr().out


def test_controller_is_skipped_on_incompatible_environment(run_small_comparison):
    envs = {"pay": ActionRewardEnv, "cart": lambda: gym.make("CartPole-v1")}
    summary = run_small_comparison(["a2c"], envs, controllers=[return_first_observation], seeds=1).summary
    assert (
        summary.iqm[1] == pytest.approx(np.mean(START_VALUES)) and "not an action of Discrete(2)" in summary.skipped[3]
    )


@pytest.mark.parametrize(
    "controller, message",
    [
        ("no_such_module:pid", "'no_such_module:pid'.*No module"),
        ("math:pid", "'math:pid'.*no attribute"),
        ("math:pi", "must be a function"),
        ("pid", "module:name"),
        ("missing.zip", "'missing.zip'.*No such file"),
        ("damaged.zip", "'damaged.zip'.*not a zip file"),
        ("policy.onnx", "'policy.onnx'.*an exported .py file, or a model's .zip"),
        ("cart.zip", "'cart.zip' cannot act.*expects the observation space"),
        (lambda observation: 1, "needs a name"),
        ({"wide": lambda observation: [1, 2]}, "'wide' cannot act.*not an action"),
        ({"faulty": lambda observation: observation[7]}, "'faulty' cannot act.*IndexError"),
        ({"a2c": return_first_observation}, "both an algorithm and a controller"),
    ],
)
def test_invalid_controller_raises_before_any_run(run_small_comparison, tmp_path, monkeypatch, controller, message):
    monkeypatch.chdir(tmp_path)
    for name in ("damaged.zip", "policy.onnx"):
        (tmp_path / name).write_text("text")
    if controller == "cart.zip":
        A2C("MlpPolicy", "CartPole-v1", device="cpu").save(controller)
    with pytest.raises(ValueError, match=message):
        run_small_comparison(["a2c"], controllers=controller if isinstance(controller, dict) else [controller])
    assert not (tmp_path / "out").exists()
