"""The compiled loop gives the same results as the Python path, for training, wrappers, callbacks and evaluation."""

import csv
import functools
import signal
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from helpers.compiled_envs import BitGrid, Corridor, Spring, WaterTank
from helpers.models import (
    VARIANTS,
    CallAtTimestep,
    assert_same_policy,
    build_model,
    build_variant,
    learn_and_check_warning,
    save_and_load,
)
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.envs import CompiledEnv
from sb3_pg.loop.evaluation import run_compiled_evaluation

MAIN_VARIANTS = ["reinforce", "ac", "dpg-gradient", "dpg-replay", "npg-network"]
parametrize_main_variants = pytest.mark.parametrize("variant", MAIN_VARIANTS)
parametrize_n_envs = pytest.mark.parametrize("n_envs", [1, 3])


def make_compiled_vec_env(n_envs=1, env_class=Spring, directory=None, wrap=lambda env: env, **monitor_kwargs):
    def make_env(i):
        return Monitor(wrap(TimeLimit(env_class(), 9)), directory and str(directory / str(i)), **monitor_kwargs)

    return DummyVecEnv([functools.partial(make_env, i) for i in range(n_envs)])


class EveryStepCallback(callbacks.BaseCallback):
    """A custom callback, which forces the Python path."""

    def _on_step(self):
        return True


class LogRecorder(KVWriter):
    """Records every logged value except wall-clock times."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(
            (step, {key: value for key, value in key_values.items() if key not in ("time/fps", "time/time_elapsed")})
        )


@pytest.fixture
def python_step_calls():
    """Yield a list with one entry per call of ``CompiledEnv.step``, without patching that method."""
    calls, code = [], CompiledEnv.step.__code__
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" and frame.f_code is code else None)
    yield calls
    sys.setprofile(None)


def snapshot_model(model):
    """Return the counters, the learning state and the environment state of ``model``."""
    snapshot = {name: getattr(model, name) for name in ("num_timesteps", "_n_updates", "_episode_num")}
    snapshot.update(
        model.collector.state_dict(), starts=model._last_episode_starts, last_obs=np.float32(model._last_obs)
    )
    snapshot["recent_episodes"] = [(info["r"], info["l"]) for info in model.ep_info_buffer]
    return snapshot | snapshot_envs(model.env)


def snapshot_envs(env):
    snapshot = {name: env.get_attr(name) for name in ("episode_lengths", "total_steps", "_elapsed_steps", "state")}
    returns = [[*monitor.episode_returns, sum(monitor.rewards)] for monitor in env.envs]
    snapshot["returns"] = [np.round(env_returns, 9) for env_returns in returns]  # Monitor's sum corrects for rounding.
    snapshot["current_episodes"] = [(len(monitor.rewards), len(monitor.episode_times)) for monitor in env.envs]
    snapshot["generators"] = [rng.bit_generator.state for rng in env.get_attr("np_random")]
    return snapshot


def assert_same_snapshot(first, second):
    assert_same_policy(first.policy, second.policy)
    np.testing.assert_equal(snapshot_model(first), snapshot_model(second))
    assert first._n_updates > 0


def linear_schedule(progress):
    return 2e-3 * progress


# Equivalence of the compiled and the Python path


@pytest.mark.parametrize("variant", [*MAIN_VARIANTS, "ac-compatible", "ac-optimizer"])
@parametrize_n_envs
def test_compiled_and_python_paths_give_same_state_logs_and_files(variant, n_envs, tmp_path):
    models, logs, files = [], [], []
    total_timesteps = 150 if "optimizer" in variant else 1100  # A torch optimizer runs in Python, which is slow.
    for name, callback in {"compiled": None, "python": EveryStepCallback()}.items():
        model = build_variant(
            variant, make_compiled_vec_env(n_envs, directory=tmp_path / name), learning_rate=linear_schedule
        )
        logs.append(LogRecorder(model).rows)
        models.append(model.learn(total_timesteps, callback, log_interval=1))
        model.env.close()
        csv_lines = [(tmp_path / name / f"{i}.monitor.csv").read_text().splitlines()[1:] for i in range(n_envs)]
        files.append([[(row["r"], row["l"]) for row in csv.DictReader(text)] for text in csv_lines])
        assert all(0 < times[0] and times == sorted(times) for times in model.env.get_attr("episode_times"))
    assert_same_snapshot(*models)
    np.testing.assert_equal(*logs)
    assert files[0] == files[1] and len(logs[0]) == 1 + total_timesteps // 1000
    lengths = {int(length) for file in files[0] for _, length in file}
    assert max(lengths) == 9 > min(lengths)  # Some episodes were truncated, and some terminated.


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG])
@pytest.mark.parametrize("env_class", [Corridor, BitGrid, WaterTank])
def test_paths_match_for_each_space_and_with_masks(algorithm, env_class):
    compiled_model, python_model = (
        build_model(algorithm, make_compiled_vec_env(2, env_class)).learn(200, callback)
        for callback in (None, EveryStepCallback())
    )
    assert_same_snapshot(compiled_model, python_model)
    assert min(compiled_model.env.envs[0].episode_returns) > -100  # No masked action was taken.


@parametrize_main_variants
def test_switching_paths_between_calls_preserves_training(variant):
    uninterrupted, segmented = (
        build_variant(variant, make_compiled_vec_env(3)).learn(210),
        build_variant(variant, make_compiled_vec_env(3)),
    )
    for call_index in range(10):
        learn_and_check_warning(
            segmented, 21, EveryStepCallback() if call_index % 2 else None, reset_num_timesteps=False
        )
    assert_same_snapshot(segmented, uninterrupted)


@pytest.mark.parametrize("case", ["no early resets", "pending seed", "pending options"])
def test_reinforce_resets_match_on_both_paths(case):
    def train_model(callback):
        model = build_model(REINFORCE, make_compiled_vec_env(3, allow_early_resets=case != "no early resets")).learn(
            30, callback
        )
        if case == "pending seed":
            model.env.seed(7)
        if case == "pending options":
            model.env.set_options({"stiffness": 2.0})
        return model.learn(300, callback, reset_num_timesteps=False)

    compiled_model, python_model = train_model(None), train_model(EveryStepCallback())
    assert_same_snapshot(compiled_model, python_model)
    assert (compiled_model.env._seeds, compiled_model.env._options) == (
        python_model.env._seeds,
        python_model.env._options,
    )


def test_callback_can_change_env_parameter():
    def increase_stiffness(model):
        model.env.env_method("set_wrapper_attr", "stiffness", 30.0)

    compiled_model = build_model(ActorCritic, make_compiled_vec_env()).learn(
        99, callbacks.EveryNTimesteps(50, CallAtTimestep(50, increase_stiffness))
    )
    assert_same_snapshot(
        compiled_model,
        build_model(ActorCritic, make_compiled_vec_env()).learn(99, CallAtTimestep(50, increase_stiffness)),
    )
    assert (
        snapshot_model(compiled_model)["recent_episodes"]
        != snapshot_model(build_model(ActorCritic, make_compiled_vec_env()).learn(99))["recent_episodes"]
    )


@parametrize_main_variants
@parametrize_n_envs
def test_checkpoint_resumes_bitwise(variant, n_envs, tmp_path):
    env_snapshots, checkpoint_timestep, total_timesteps = [], 31 * n_envs, 60 * n_envs
    snapshot_callback = callbacks.EveryNTimesteps(
        checkpoint_timestep,
        CallAtTimestep(checkpoint_timestep, lambda model: env_snapshots.append(deepcopy(model.env))),
    )
    uninterrupted = build_variant(variant, make_compiled_vec_env(n_envs), learning_rate=linear_schedule)
    uninterrupted.learn(
        total_timesteps, [callbacks.CheckpointCallback(31, tmp_path, save_replay_buffer=True), snapshot_callback]
    )
    resumed = VARIANTS[variant][0].load(
        tmp_path / f"rl_model_{checkpoint_timestep}_steps", env_snapshots[0], force_reset=False
    )
    if variant == "dpg-replay":
        resumed.load_replay_buffer(tmp_path / f"rl_model_replay_buffer_{checkpoint_timestep}_steps")
    assert_same_snapshot(resumed.learn(total_timesteps - checkpoint_timestep, reset_num_timesteps=False), uninterrupted)


def test_stepping_env_before_reset_raises():
    resumed = save_and_load(
        build_model(ActorCritic, make_compiled_vec_env()).learn(5), make_compiled_vec_env(), force_reset=False
    )
    with pytest.raises(RuntimeError, match="needs reset"):
        resumed.learn(5, reset_num_timesteps=False)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG, NPG])
def test_sigint_stops_training_and_resumes_exactly(algorithm):
    def interrupt_from_schedule(progress):
        if progress < 0.7 and pending_signals:
            signal.raise_signal(pending_signals.pop())
        return 1e-3

    pending_signals, handler = [signal.SIGINT], signal.signal(signal.SIGINT, signal.default_int_handler)
    model = build_model(algorithm, make_compiled_vec_env(), learning_rate=interrupt_from_schedule)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(300)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 90 <= model.num_timesteps < 120
    model.learn(300 - model.num_timesteps, reset_num_timesteps=False)
    assert_same_snapshot(
        model, build_model(algorithm, make_compiled_vec_env(), learning_rate=interrupt_from_schedule).learn(300)
    )


# Selection of the path


def wrap_with_counter(method, calls):
    @functools.wraps(method)
    def count_and_call(*args, **kwargs):
        calls.append(1)
        return method(*args, **kwargs)

    return count_and_call


def test_sb3_wrappers_and_callbacks_use_compiled_loop(python_step_calls, capsys, tmp_path):
    gym.register("CompiledSpring-v0", Spring, max_episode_steps=9)
    model = build_model(ActorCritic, gym.make("CompiledSpring-v0"), verbose=1)
    del gym.registry["CompiledSpring-v0"]
    model.learn(300, [callbacks.CheckpointCallback(200, tmp_path), callbacks.LogEveryNTimesteps(120)])
    assert len(python_step_calls) == 3 and "in the compiled loop" in capsys.readouterr().out


@pytest.mark.parametrize("layer", ["Monitor", "TimeLimit", "Spring", "CompiledEnv", "DummyVecEnv"])
@pytest.mark.parametrize("patch_level", ["object", "class"])
def test_patched_step_selects_python_path(layer, patch_level, monkeypatch, capsys):
    env, calls = make_compiled_vec_env(2), []
    last_env = env.envs[1]
    instance = {"Monitor": last_env, "TimeLimit": last_env.env, "DummyVecEnv": env}.get(layer, last_env.unwrapped)
    target = instance if patch_level == "object" else CompiledEnv if layer == "CompiledEnv" else type(instance)
    monkeypatch.setattr(target, "step", wrap_with_counter(target.step, calls))
    build_model(ActorCritic, env, verbose=1).learn(40)
    assert len(calls) == (40 if patch_level == "class" and instance is not env else 20)
    assert "through Python, since" in capsys.readouterr().out


class CustomTimeLimit(TimeLimit):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


class CustomStepEnv(Spring):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


def patch_transition(env):
    env.unwrapped.transition = lambda state, action, rng: (state, 1.0, False)
    return env


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (dict(wrap=lambda env: gym.wrappers.TransformReward(env, lambda _: 1.0)), "wrapped in TransformReward"),
        (dict(wrap=lambda env: CustomTimeLimit(env, 5)), "wrapped in CustomTimeLimit"),
        (dict(env_class=CustomStepEnv), "CustomStepEnv overrides step"),
        (dict(wrap=patch_transition), "a method that was replaced"),
    ],
)
def test_custom_env_code_selects_python_path(arguments, reason, capsys):
    model = build_model(ActorCritic, make_compiled_vec_env(**arguments), verbose=1).learn(30)
    assert {info["r"] / info["l"] for info in model.ep_info_buffer} == {1}
    assert reason in capsys.readouterr().out


def test_vec_env_wrapper_selects_python_path(capsys):
    model = build_model(ActorCritic, VecNormalize(make_compiled_vec_env()), verbose=1).learn(30)
    assert round(model.env.obs_rms.count) == 31 and "its VecEnv is VecNormalize" in capsys.readouterr().out


# Callbacks


class TriggerRecorder(callbacks.BaseCallback):
    """Records the timestep and the rewards each time that its parent callback triggers it."""

    def __init__(self, records):
        super().__init__()
        self.records = records

    def _on_step(self):
        self.records.append((self.num_timesteps, self.parent.n_calls, self.locals["rewards"].tolist()))
        return True


class CustomPathCheckpoint(callbacks.CheckpointCallback):
    def _checkpoint_path(self, checkpoint_type="", extension=""):
        return f"{self.save_path}/{self.num_timesteps}.{extension}"


def make_eval_callback(**kwargs):
    env = make_compiled_vec_env()
    env.seed(1)
    return callbacks.EvalCallback(env, n_eval_episodes=1, verbose=0, **kwargs)


SB3_CALLBACK_FACTORIES = {
    "evaluation": lambda records, directory: make_eval_callback(
        eval_freq=23, callback_after_eval=TriggerRecorder(records)
    ),
    "no evaluation": lambda records, directory: [make_eval_callback(eval_freq=0), make_eval_callback(eval_freq=np.inf)],
    "threshold": lambda records, directory: make_eval_callback(
        eval_freq=23, callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-99)
    ),
    "no improvement": lambda records, directory: make_eval_callback(
        eval_freq=7, callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1)
    ),
    "checkpoint": lambda records, directory: CustomPathCheckpoint(37, directory),
    "episodes": lambda records, directory: callbacks.StopTrainingOnMaxEpisodes(8),
    "every n": lambda records, directory: callbacks.EveryNTimesteps(20, TriggerRecorder(records)),
    "logs": lambda records, directory: callbacks.LogEveryNTimesteps(25),
    "twice": lambda records, directory: (
        [make_eval_callback(eval_freq=23, callback_after_eval=TriggerRecorder(records))] * 2
    ),
    "nested": lambda records, directory: [
        callbacks.CallbackList(
            [
                callbacks.EveryNTimesteps(20, TriggerRecorder(records)),
                callbacks.CallbackList([callbacks.LogEveryNTimesteps(31)]),
            ]
        ),
        callbacks.StopTrainingOnMaxEpisodes(12),
    ],
}


@pytest.mark.parametrize("name", SB3_CALLBACK_FACTORIES)
@parametrize_n_envs
def test_sb3_callbacks_trigger_identically_on_both_paths(name, n_envs, tmp_path):
    runs, models = [], []
    for directory, extra_callbacks in ((tmp_path / "compiled", []), (tmp_path / "python", [EveryStepCallback()])):
        records, model = [], build_model(ActorCritic, make_compiled_vec_env(n_envs))
        created, logs = SB3_CALLBACK_FACTORIES[name](records, directory), LogRecorder(model).rows
        tested_callbacks = created if isinstance(created, list) else [created]
        for reset_num_timesteps in (True, False, True):
            model.learn(50 * n_envs, tested_callbacks + extra_callbacks, reset_num_timesteps=reset_num_timesteps)
            records.append(
                [
                    (callback.n_calls, callback.num_timesteps, getattr(callback, "n_episodes", 0))
                    for callback in tested_callbacks
                ]
            )
        runs.append([records, logs, sorted(file.name for file in directory.glob("*"))])
        models.append(model)
    np.testing.assert_equal(*runs)
    assert_same_snapshot(*models)


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_progress_bar_reaches_total():
    pytest.importorskip("tqdm.rich")
    progress_callback = callbacks.ProgressBarCallback()
    build_model(ActorCritic, make_compiled_vec_env(3)).learn(
        4500, [progress_callback, callbacks.LogEveryNTimesteps(1000)]
    )
    assert progress_callback.pbar.n == progress_callback.pbar.total == 4500


class CustomIdleCallback(callbacks.BaseCallback):
    def idle_steps(self):
        return 1000

    def _on_step(self):
        return True


@pytest.mark.parametrize("base", [callbacks.LogEveryNTimesteps, CustomIdleCallback])
@pytest.mark.parametrize("method", ["_on_step", "on_step", "update_locals", "_on_rollout_end"])
@pytest.mark.parametrize("patch_level", ["subclass", "object"])
def test_overridden_callback_runs_at_every_step(base, method, patch_level, capsys):
    calls = []
    callback = type(
        "CustomCallback",
        (base,),
        {method: wrap_with_counter(getattr(base, method), calls)} if patch_level == "subclass" else {},
    )(100)
    if patch_level == "object":
        setattr(callback, method, wrap_with_counter(getattr(callback, method), calls))
    build_model(ActorCritic, make_compiled_vec_env(), verbose=1).learn(
        20, callbacks.CallbackList([callbacks.CallbackList([callback])])
    )
    assert len(calls) == 20 and "a callback runs at every step" in capsys.readouterr().out


def test_patched_class_and_function_callbacks_run_at_every_step(monkeypatch):
    calls = []
    build_model(ActorCritic, make_compiled_vec_env()).learn(20, callbacks.LogEveryNTimesteps(100))
    monkeypatch.setattr(
        callbacks.EveryNTimesteps, "_on_step", wrap_with_counter(callbacks.EveryNTimesteps._on_step, calls)
    )
    build_model(ActorCritic, make_compiled_vec_env()).learn(20, callbacks.LogEveryNTimesteps(100))
    build_model(ActorCritic, make_compiled_vec_env()).learn(20, wrap_with_counter(lambda *_: True, calls))
    assert len(calls) == 40


# Runs in a subprocess, because importing the Zoo replaces Gymnasium's TimeLimit.
ZOO_SCRIPT = """
import gymnasium as gym, optuna
from loop.test_compiled_loop import *
from rl_zoo3.callbacks import SaveVecNormalizeCallback, TrialEvalCallback
from rl_zoo3.gym_patches import PatchedTimeLimit

runs = []
for extra in ([], [EveryStepCallback()]):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=0, n_warmup_steps=3))
    env, eval_env = (DummyVecEnv([lambda: Monitor(PatchedTimeLimit(Spring(), 9))] * 2) for _ in range(2))
    eval_env.seed(1)
    trial = TrialEvalCallback(eval_env, study.ask(), 2, eval_freq=17)
    model = build_model(ActorCritic, env, verbose=1).learn(999, [trial, SaveVecNormalizeCallback(10, "."), *extra])
    runs.append([snapshot_model(model), study.trials[0].intermediate_values])
    assert trial.is_pruned and model.num_timesteps == 3 * 17 * 2
np.testing.assert_equal(*runs)
"""


def test_zoo_callbacks_and_time_limit_use_compiled_loop(tmp_path):
    code = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}){ZOO_SCRIPT}"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "in the compiled loop" in result.stdout


# Evaluation


@pytest.mark.parametrize(
    "algorithm, env_class", [(NPG, Spring), (DPG, Spring), (NPG, Corridor), (NPG, BitGrid), (NPG, WaterTank)]
)
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["compiled", "python"])
@parametrize_n_envs
def test_compiled_evaluation_matches_evaluate_policy(algorithm, env_class, deterministic, wrap, n_envs):
    model = build_model(algorithm, make_compiled_vec_env(env_class=env_class)).learn(60)
    first, second, model_copy = (
        make_compiled_vec_env(n_envs, env_class, wrap=wrap),
        make_compiled_vec_env(n_envs, env_class, wrap=wrap),
        deepcopy(model),
    )
    first.seed(4), second.seed(4)
    evaluate = evaluate_maskable_policy if env_class is Corridor else evaluate_policy
    expected = evaluate(model_copy, second, n_eval_episodes=7, deterministic=deterministic, return_episode_rewards=True)
    assert run_compiled_evaluation(model, first, 7, deterministic) == expected
    np.testing.assert_equal(snapshot_envs(first), snapshot_envs(second))


class EpisodicLifeWrapper(gym.Wrapper):
    """Signals termination every fourth step without ending the Monitor's episode, like ``EpisodicLifeEnv``."""

    step_count, is_episode_over = 0, True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_episode_over else (self.last_observation, {})

    def step(self, action):
        self.last_observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_count, self.is_episode_over = self.step_count + 1, terminated or truncated
        return (
            self.last_observation,
            reward,
            terminated or self.step_count % 4 == 0,
            truncated,
            info | {"is_success": self.step_count},
        )


def test_compiled_evaluation_counts_monitor_episodes_and_reports_each_done():
    model = build_model(NPG, make_compiled_vec_env()).learn(60)
    first, second = (DummyVecEnv([lambda: EpisodicLifeWrapper(Monitor(TimeLimit(Spring(), 9)))] * 3) for _ in range(2))
    first.seed(4), second.seed(4)
    eval_callback, success_flags = callbacks.EvalCallback(second), []
    expected = evaluate_policy(
        model, second, 7, callback=eval_callback._log_success_callback, return_episode_rewards=True
    )
    assert (
        run_compiled_evaluation(model, first, 7, True, lambda info: success_flags.append(info["is_success"]))
        == expected
    )
    assert success_flags == eval_callback._is_success_buffer and len(success_flags) > 7


def test_compiled_evaluation_returns_none_for_custom_predict_or_wrapper(monkeypatch):
    model = build_model(NPG, make_compiled_vec_env())
    assert run_compiled_evaluation(model, VecNormalize(make_compiled_vec_env()), 1, True) is None
    monkeypatch.setattr(NPG, "predict", wrap_with_counter(NPG.predict, []))
    assert run_compiled_evaluation(model, make_compiled_vec_env(), 1, True) is None
