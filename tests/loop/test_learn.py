"""``learn``: step counts, callbacks, logs, schedules, and effects on the process."""

import csv
import gc
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers.models import (
    REPLAY_KWARGS,
    VARIANTS,
    CallAtTimestep,
    assert_same_policy,
    build_model,
    build_variant,
    get_weights,
    learn_and_check_warning,
    make_box,
    make_dummy_vec_env,
    parametrize_algorithms,
    save_and_load,
)
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from threadpoolctl import ThreadpoolController

import sb3_pg
from sb3_pg import DPG, NPG, REINFORCE, ActorCritic


@parametrize_algorithms
@pytest.mark.parametrize(("n_envs", "expected_timesteps"), [(1, 64), (4, 64), (3, 66)])
@pytest.mark.parametrize("max_episode_steps", [7, None])
def test_learn_takes_requested_timesteps(algorithm, n_envs, expected_timesteps, max_episode_steps):
    model = build_model(algorithm, make_dummy_vec_env(n_envs, max_episode_steps=max_episode_steps))
    assert learn_and_check_warning(model, 64) is model
    assert model.num_timesteps == sum(map(len, model.env.get_attr("action_history"))) == expected_timesteps
    assert learn_and_check_warning(model, 64, reset_num_timesteps=False).num_timesteps == 2 * expected_timesteps
    assert learn_and_check_warning(model, 64.0).num_timesteps == expected_timesteps
    assert model.learn(float("inf"), CallAtTimestep(12, lambda model: False)).num_timesteps == 12


class ConstantEnv(gym.Env):
    observation_space, action_space = make_box(1), make_box(1)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, False, False, {}


@pytest.mark.parametrize(
    ("algorithm", "algorithm_kwargs"),
    [
        (ActorCritic, {}),
        (DPG, {}),
        (DPG, dict(REPLAY_KWARGS, tau=0.5, train_freq=1)),
        (NPG, dict(critic="lstsq")),
        (NPG, {}),
    ],
)
def test_critic_bootstraps_at_time_limit(algorithm, algorithm_kwargs):
    """A critic that treated truncation as termination would converge to about 2.2."""
    env = gym.wrappers.TimeLimit(ConstantEnv(), 5)
    schedule = (
        {} if algorithm_kwargs.get("critic") == "lstsq" else dict(critic_learning_rate=lambda progress: 0.02 * progress)
    )
    policy = build_model(algorithm, env, gamma=0.8, **schedule, **algorithm_kwargs).learn(1500).policy
    assert policy.predict_values(policy.obs_to_tensor(np.ones(1))[0]).item() == pytest.approx(5, rel=0.05)


class EventRecorder(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.events, self.step_locals = "", []

    def _on_training_start(self):
        self.events += "["

    def _on_rollout_start(self):
        self.events += "("

    def _on_step(self):
        self.events += "."
        self.step_locals.append(dict(self.locals))
        return True

    def _on_rollout_end(self):
        self.events += ")"

    def _on_training_end(self):
        self.events += "]"


@parametrize_algorithms
def test_callback_receives_every_step_and_its_locals(algorithm):
    recorder = EventRecorder()
    model = build_model(algorithm, make_dummy_vec_env(2)).learn(60, recorder, tb_log_name="name")
    assert re.fullmatch(r"\[(\(\.+\))+(\(\.+)?\]", recorder.events)
    assert (recorder.events.count("."), recorder.events.count(")")) == (30, model._n_updates)
    np.testing.assert_array_equal(
        np.stack([step["actions"] for step in recorder.step_locals], 1), model.env.get_attr("action_history")
    )
    for step in recorder.step_locals:
        assert (step["total_timesteps"], step["tb_log_name"], step["self"]) == (60, "name", model)
        assert step["new_obs"].shape == (2, 3) and step["rewards"].shape == (2,)
        assert ["terminal_observation" in info for info in step["infos"]] == step["dones"].tolist()


def test_callback_can_replace_action_noise_at_start():
    class NoiseReplacer(EventRecorder):
        def _init_callback(self):
            self.model.action_noise = NormalActionNoise(self.model.action_noise._mu, np.zeros(2))

    noise = NormalActionNoise(np.zeros(2), np.ones(2))
    model = build_model(DPG, make_dummy_vec_env(), "LinearPolicy", action_noise=noise, learning_rate=0).learn(
        10, NoiseReplacer()
    )
    np.testing.assert_array_equal(model.env.get_attr("action_history")[0], np.full((10, 2), 0.5))


def test_action_noise_replaced_during_training_applies_to_all_envs():
    class NoiseReplacer(callbacks.BaseCallback):
        def _on_step(self):
            self.model.action_noise = NormalActionNoise(np.array([0.0, 1.0]), np.zeros(2))
            return True

    model = build_model(DPG, make_dummy_vec_env(2), "LinearPolicy", learning_rate=0).learn(10, NoiseReplacer())
    for action_history in model.env.get_attr("action_history"):
        np.testing.assert_array_equal(action_history[-1], [0.5, model.action_space.high[1]])


@parametrize_algorithms
@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_sb3_callbacks_evaluate_save_and_stop(algorithm, tmp_path):
    def make_eval_callback(**kwargs):
        return callbacks.EvalCallback(
            VecNormalize(make_dummy_vec_env()), n_eval_episodes=1, eval_freq=10, verbose=0, **kwargs
        )

    def count_steps_until_stop(callback):
        return build_model(algorithm, VecNormalize(make_dummy_vec_env(2))).learn(1000, callback).num_timesteps

    checkpoints = callbacks.CheckpointCallback(1, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    callback_list = [
        make_eval_callback(best_model_save_path=tmp_path, log_path=tmp_path),
        callbacks.EveryNTimesteps(30, checkpoints),
    ]
    model = build_model(algorithm, VecNormalize(make_dummy_vec_env(2))).learn(60, callback_list, progress_bar=True)
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [20, 40, 60]
    assert algorithm.load(tmp_path / "best_model").num_timesteps in (20, 40, 60)
    assert (tmp_path / "rl_model_vecnormalize_30_steps.pkl").exists()
    assert_same_policy(algorithm.load(tmp_path / "rl_model_60_steps").policy, model.policy)
    assert (
        count_steps_until_stop(make_eval_callback(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-100)))
        == 20
    )
    assert (
        count_steps_until_stop(make_eval_callback(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(0)))
        < 200
    )
    max_episodes_callback = callbacks.StopTrainingOnMaxEpisodes(2)
    assert count_steps_until_stop(max_episodes_callback) <= 42 and max_episodes_callback.n_episodes in (4, 5)
    assert count_steps_until_stop(lambda callback_locals, _: callback_locals["self"].num_timesteps < 10) == 10


@parametrize_algorithms
def test_zoo_callbacks_prune_save_and_log(algorithm, tmp_path):
    # Importing the package would replace Gymnasium's TimeLimit for every other test, so read the one file.
    zoo_directory = Path(importlib.util.find_spec("rl_zoo3").origin).parent
    zoo = runpy.run_path(str(zoo_directory / "callbacks.py"))
    trial = zoo["optuna"].create_study(pruner=zoo["optuna"].pruners.ThresholdPruner(upper=-100, n_warmup_steps=2)).ask()
    evaluation = zoo["TrialEvalCallback"](VecNormalize(make_dummy_vec_env()), trial, n_eval_episodes=1, eval_freq=15)
    callback_list = [evaluation, zoo["SaveVecNormalizeCallback"](10, tmp_path), zoo["RawStatisticsCallback"]()]
    model = build_model(algorithm, VecNormalize(make_dummy_vec_env()), tensorboard_log=str(tmp_path)).learn(
        100, callback_list
    )
    model.logger.close()
    assert evaluation.is_pruned and model.num_timesteps == 30 and (tmp_path / "vecnormalize.pkl").exists()
    (events,) = (tmp_path / f"{algorithm.__name__}_1").iterdir()
    assert b"raw/rollouts/episodic_return" in events.read_bytes() and b"train/n_updates" in events.read_bytes()


@parametrize_algorithms
def test_metrics_are_logged_to_csv_and_stdout(algorithm, tmp_path, capsys):
    model = build_model(algorithm)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(60, callbacks.LogEveryNTimesteps(30), log_interval=None).logger.close()
    rows = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))
    assert [row["time/total_timesteps"] for row in rows] == ["30", "60"]
    mean = np.mean(model.env.envs[0].get_episode_rewards())
    assert float(rows[1]["rollout/ep_rew_mean"]) == pytest.approx(mean, abs=1e-5)
    assert not capsys.readouterr().out
    build_model(algorithm, verbose=1).learn(200)
    assert capsys.readouterr().out.count("total_timesteps") == 1


@parametrize_algorithms
def test_loaded_model_trains_and_evaluates_after_set_env(algorithm):
    model, env = save_and_load(build_model(algorithm).learn(20)), make_dummy_vec_env()
    with pytest.raises(ValueError, match="set_env"):
        model.learn(10)
    model.set_env(env)
    assert (
        model.learn(30, reset_num_timesteps=False).num_timesteps == 50 and len(env.get_attr("action_history")[0]) == 30
    )
    env = make_dummy_vec_env()
    assert evaluate_policy(model, env, 3)[0] == pytest.approx(np.mean(env.envs[0].get_episode_rewards()), abs=1e-5)


@parametrize_algorithms
def test_schedule_progress_stays_in_unit_interval(algorithm):
    progress_values = []

    def linear_schedule(progress):
        progress_values.append(progress)
        return 1e-3 * progress

    env = gym.wrappers.TimeLimit(ConstantEnv(), 1000)
    algorithm_kwargs = {REINFORCE: dict(n_episodes=1), NPG: dict(n_steps=1000)}.get(algorithm, {})
    model = build_model(algorithm, env, learning_rate=linear_schedule, **algorithm_kwargs).learn(1500)
    initial_weights, update_count = get_weights(model.policy), model._n_updates
    for _ in range(6):
        model.learn(100, reset_num_timesteps=False)
    assert 0 < min(progress_values) and max(progress_values) <= 1
    assert model._n_updates > update_count > 0 and (get_weights(model.policy) != initial_weights).any()


@parametrize_algorithms
def test_learn_limits_and_restores_blas_threads(algorithm):
    """Without the limit, concurrent runs would oversubscribe the CPU cores."""
    blas, active_pools = ThreadpoolController().select(internal_api="openblas"), []
    if not blas.info():
        pytest.skip("NumPy does not use OpenBLAS")
    with blas.limit(limits=2):
        build_model(algorithm).learn(20, CallAtTimestep(5, lambda model: active_pools.extend(blas.info())))
        assert {pool["num_threads"] for pool in active_pools} == {1}
        assert {pool["num_threads"] for pool in blas.info()} == {2}


def test_deleted_model_is_freed_without_garbage_collection():
    """With torch imported, the cyclic garbage collector rarely runs, so reference cycles would leak models."""
    gc.disable()
    try:
        for variant in VARIANTS:
            build_variant(variant).learn(20)  # The first import or compilation retains its caller's frames.
            model = learn_and_check_warning(build_variant(variant).learn(20), 5, lambda *_: True)
            references = [weakref.ref(component) for component in (model, model.policy, model.collector, model.rule)]
            del model
            assert [reference() for reference in references] == [None] * 4, variant
    finally:
        gc.enable()


def test_read_only_installation_trains(tmp_path):
    """A regular file at each cache directory's path prevents writes, even for a user who bypasses permissions."""
    ignored = shutil.ignore_patterns("__pycache__", "kernel_cache")
    package = shutil.copytree(Path(sb3_pg.__file__).parent, tmp_path / "sb3_pg", ignore=ignored)
    bytecode_paths = [source.parent / "__pycache__" for source in package.rglob("*.py")]
    for blocked_path in [tmp_path / "home", package / "kernel_cache", *bytecode_paths]:
        blocked_path.touch()
    script = (
        "import sb3_pg; print(sb3_pg.__file__);"
        "model = sb3_pg.REINFORCE('LinearPolicy', 'FrozenLake-v1', preset='textbook', seed=0);"
        "print(model.learn(100)._n_updates)"
    )
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(tmp_path / "home"))
    env = {name: value for name, value in {**os.environ, **home}.items() if name != "NUMBA_CACHE_DIR"}
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    imported_path, update_count = result.stdout.splitlines()
    assert Path(imported_path).parent == package and int(update_count) > 0 and not list(tmp_path.rglob("*.kernel"))


def test_documented_sb3_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "sb3.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, namespace := {})
        assert namespace["model"]._n_updates > 0
    assert examples and "can run code" in page
