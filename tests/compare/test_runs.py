"""Single runs of a comparison: budgets, the training clock, evaluation and fingerprints."""

import base64
import errno
import importlib
import io
import json
import pickle
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numba
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TimeLimit
from helpers.synthetic_algorithm import UNSCALED
from numba.core.caching import IndexDataCacheFile
from stable_baselines3 import A2C, DQN

from sb3_pg import ActorCritic
from sb3_pg.analysis import gradient_report
from sb3_pg.compare import Variant
from sb3_pg.compare.execution import clock
from sb3_pg.compare.execution.experiment import execute_job
from sb3_pg.compare.planning.plan import plan_experiments
from sb3_pg.compare.records import EVAL_SEED, EvaluationConfig, TrainingJob
from sb3_pg.compare.storage.fingerprint import compute_fingerprint

#: Values recorded by the environments and algorithms below. ``now`` is the time of the fake clock, in seconds.
recorded = SimpleNamespace()


@pytest.fixture(autouse=True)
def reset_recorded_values():
    vars(recorded).update(now=0.0, start_states=[], training_steps=0, progress=[], threads=set())


class TimedRewardEnv(gym.Env):
    """An endless environment whose reward is the action. A step takes 1/128 s in training and 1 s in evaluation."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-999, 999, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(1, dtype=np.float32)
        if seed is not None:
            self.is_evaluating = seed >= EVAL_SEED
            recorded.start_states += [self.state.item()] if self.is_evaluating else []
        return self.state, {}

    def step(self, action):
        recorded.now += 1 if self.is_evaluating else 1 / 128
        recorded.training_steps += not self.is_evaluating
        return self.state, float(action[0]), False, False, {}


def make_one_step_env():
    return TimeLimit(TimedRewardEnv(), 1)


def record_progress(progress):
    recorded.progress.append(progress)
    return progress


class UpdateCountingA2C(A2C):
    """An algorithm whose action is its number of updates. An update takes 1 s."""

    def train(self):
        self._update_learning_rate(self.policy.optimizer)
        recorded.now += 1
        recorded.threads.add(th.get_num_threads())
        self.policy.action_net.weight.data.zero_()
        self.policy.action_net.bias.data += 1


def execute_run(algo, env=make_one_step_env, run_number=1, **overrides):
    options = {"n_timesteps": 40, "seconds": None, "evaluations": 2, "eval_episodes": 2, "eval_max_steps": None}
    (experiment,) = plan_experiments(
        {"it": algo}, {"env": env}, EvaluationConfig(**{**options, "deterministic": None, **overrides})
    )
    return execute_job(cloudpickle.dumps(TrainingJob(experiment, run_number)))


@pytest.fixture
def fake_clock(monkeypatch):
    monkeypatch.setattr(
        clock, "time", SimpleNamespace(perf_counter=lambda: recorded.now, process_time=time.process_time)
    )


@pytest.mark.parametrize("budget, updates", [(64, [0, 2, 4]), (63, [0, 1, 3])])
def test_update_beyond_step_budget_is_excluded(fake_clock, budget, updates):
    result, _ = execute_run((UpdateCountingA2C, {"n_steps": 8, "n_envs": 2, **UNSCALED}), n_timesteps=budget)
    assert result.scores == pytest.approx(updates, abs=0.02)
    assert result.steps == [0, budget // 2, budget]
    assert recorded.training_steps == 64 and recorded.threads == {1}
    assert result.seconds[-1] == 64 / 128 + updates[-1]  # Without the six seconds of evaluation


def test_update_ending_after_time_budget_is_excluded(fake_clock):
    # Updates end at 1.25, 2.5, 3.75 and 5 seconds.
    result, files = execute_run(
        (UpdateCountingA2C, {"n_steps": 32, "learning_rate": record_progress, **UNSCALED}),
        n_timesteps=None,
        seconds=4.5,
    )
    assert result.scores == pytest.approx([0, 1, 3], abs=0.02)
    assert result.seconds == [0, 2.25, 4.5]
    assert sorted(set(recorded.progress)) == pytest.approx([1 - start / 4.5 for start in (4, 2.75, 1.5, 0.25, 0)])
    saved = A2C.load(io.BytesIO(files["env.zip"]))
    assert saved.policy.action_net.bias.item() == 3 and saved.lr_schedule(0.3) == 0.3


@pytest.mark.parametrize(
    "algo, name, settings",
    [
        ("ppo", "clip_range", {"n_steps": 16, "batch_size": 16, "n_epochs": 1}),
        ("ars", "delta_std", {}),
        ("ac", "critic_learning_rate", {}),
        ("npg", "target_kl", {"n_steps": 16}),
    ],
)
def test_other_schedules_follow_training_clock(fake_clock, algo, name, settings):
    variant = (algo, {name: lambda progress: record_progress(progress) * 1e-2, **settings})
    result = execute_run(variant, n_timesteps=None, seconds=0.5, evaluations=1)[0]
    assert result.status == "finished" and not [text for text in result.warnings if "no effect" in text]
    assert {0.75, 0.5, 0.25} <= set(recorded.progress)


def test_exploration_follows_clock_and_checkpoint_stores_original_schedule(fake_clock):
    model = DQN(
        "MlpPolicy", MaskedActionEnv(), seed=0, buffer_size=10, exploration_fraction=1.0, exploration_final_eps=0.0
    )
    training_clock, checkpoint = clock.TrainingClock(), io.BytesIO()
    with clock.use_timed_schedules(model, training_clock, 0.5), training_clock.measure_time():
        model.learn(16)
        model.save(checkpoint)
    assert type(model) is DQN and model.exploration_rate == 0.75
    assert cloudpickle.loads(cloudpickle.dumps(model.exploration_schedule))(0.5) == 0.5
    assert b"_TimedSchedule" not in base64.b64decode(
        read_model_data(checkpoint)["exploration_schedule"][":serialized:"]
    )


def read_model_data(file):
    return json.loads(zipfile.ZipFile(file).read("data"))


@pytest.mark.parametrize("algo", ["ac", "dpg"])
def test_sb3_pg_algorithms_follow_time_budget(fake_clock, algo):
    replay_options = {"learning_starts": 4} if algo == "dpg" else {}
    variant = (algo, {"learning_rate": lambda progress: record_progress(progress) * 1e-3, **replay_options})
    one_eval, four_evals = (execute_run(variant, n_timesteps=None, seconds=0.5, evaluations=n)[0] for n in (1, 4))
    assert (
        four_evals.steps == [0, 16, 32, 48, 64] and four_evals.scores[0] != four_evals.scores[-1] == one_eval.scores[-1]
    )
    assert {0.75, 0.5, 0.25} <= set(recorded.progress)


def test_clock_pauses_during_numba_compilation(fake_clock):
    def double_value(x):
        raise NotImplementedError

    @numba.extending.overload(double_value)
    def compile_slowly(x):
        recorded.now += 100
        return lambda x: 2 * x

    training_clock = clock.TrainingClock()
    with training_clock.measure_time():
        seconds = numba.njit(lambda x: double_value(x))(1)
        recorded.now += seconds
    assert recorded.now > 100 and training_clock() == 2


@pytest.mark.parametrize("algo", ["ars", "reinforce"])
def test_training_stops_at_step_budget(algo):
    result, _ = execute_run(algo, lambda: TimeLimit(TimedRewardEnv(), 7), n_timesteps=30)
    assert result.status == "finished" and 30 <= recorded.training_steps <= 31


def test_every_evaluation_has_the_same_start_states():
    execute_run("a2c")
    execute_run("ac", run_number=2)
    assert (
        recorded.start_states == recorded.start_states[:2] * 6 and recorded.start_states[0] != recorded.start_states[1]
    )


@pytest.mark.parametrize("algo", ["a2c", "ac"])
def test_evaluation_does_not_affect_training_or_normalization(algo):
    variant = Variant(algo, {"normalize": True}, zoo_settings=False)
    (one_eval, one_eval_files), (four_evals, four_evals_files) = (
        execute_run(variant, evaluations=n, deterministic=False) for n in (1, 4)
    )
    assert one_eval.scores[-1] == four_evals.scores[-1]
    for files in (one_eval_files, four_evals_files):
        assert pickle.loads(files["env/vecnormalize.pkl"]).obs_rms.count == pytest.approx(41, abs=0.01)
    assert execute_run(variant, deterministic=True)[0].scores[-1] != one_eval.scores[-1]


def test_score_matches_saved_policy_and_normalization():
    result, files = execute_run(
        ("a2c", {"normalize": True, "env_wrapper": None, "learning_rate": lambda progress: 0.01})
    )
    states = pickle.loads(files["env/vecnormalize.pkl"]).normalize_obs(np.array(recorded.start_states[:2])[:, None])
    actions, _ = A2C.load(io.BytesIO(files["env.zip"])).predict(states, deterministic=True)
    assert result.scores[-1] == pytest.approx(actions.mean(), abs=1e-5)


def test_unbounded_evaluation_episode_is_truncated(monkeypatch):
    monkeypatch.setattr("sb3_pg.compare.execution.experiment.EVAL_STEP_LIMIT", 25)
    result, files = execute_run("ac", TimedRewardEnv)
    assert (np.load(io.BytesIO(files["evaluations.npz"]))["ep_lengths"] == 25).all() and result.cut_episodes == 2


class MaskedActionEnv(TimedRewardEnv):
    action_space = gym.spaces.Discrete(4)

    def action_masks(self):
        return np.arange(4) == 3

    def step(self, action):
        return super().step([action])


@pytest.mark.parametrize("algo", [("sb3_contrib.MaskablePPO", {"n_steps": 64}), ("ppo_lstm", {"n_steps": 64}), "ac"])
def test_action_masks_are_passed_to_supporting_algorithms(algo):
    result, _ = execute_run(algo, lambda: TimeLimit(MaskedActionEnv(), 5), deterministic=False)
    assert result.status == "finished"
    assert (result.scores == [15, 15, 15]) == (algo[0] != "ppo_lstm")


def test_masks_of_continuous_actions_are_ignored():
    class MaskedContinuousEnv(TimedRewardEnv):
        def action_masks(self):
            return np.array([True, False])

    assert execute_run("ac", lambda: TimeLimit(MaskedContinuousEnv(), 1))[0].scores == execute_run("ac")[0].scores


def raise_disk_full_error():
    try:
        raise OSError(errno.ENOSPC, "The disk is full")
    except OSError as error:
        raise RuntimeError("The simulator cannot write its log") from error


def load_corrupt_kernel_cache():
    with tempfile.TemporaryDirectory() as directory:
        index = IndexDataCacheFile(directory, "kernel", source_stamp=0)
        Path(directory, "kernel.nbi").write_bytes(pickle.dumps(numba.__version__) + pickle.dumps(None))
        index.load("signature")


@pytest.mark.parametrize(
    "raise_error, status",
    [
        (raise_disk_full_error, "unfinished"),
        (load_corrupt_kernel_cache, "unfinished"),
        (lambda: pickle.loads(b""), "unfinished"),
        (lambda: pickle.loads(pickle.dumps("cut short")[:-5]), "unfinished"),
        (lambda: th.empty(2**60, dtype=th.uint8), "unfinished"),
        (lambda: np.empty(2**60, np.uint8), "unfinished"),
        (lambda: th.distributions.Normal(th.tensor(np.nan), 1.0, validate_args=True), "failed"),
        (lambda: th.linalg.inv(th.zeros(2, 2)), "failed"),
    ],
)
def test_system_error_is_unfinished_and_algorithm_error_is_failed(raise_error, status):
    class FailingEnv(TimedRewardEnv):
        def step(self, action):
            raise_error()

    assert execute_run("ars", FailingEnv)[0].status == status


def test_run_preserves_cpu_rng_and_does_not_read_gpu_rng(monkeypatch):
    cuda_calls = []
    monkeypatch.setattr(th.cuda, "device_count", lambda: 2)
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all"):
        monkeypatch.setattr(th.cuda, name, lambda *args, name=name: cuda_calls.append(name))
    before = th.get_rng_state()
    plan_experiments(["a2c", "ac"], ["CartPole-v1"], EvaluationConfig(10, None, 1, 1, None, None))
    assert th.equal(th.get_rng_state(), before) and not cuda_calls
    assert execute_run("a2c")[0].status == "finished"
    assert cuda_calls == ["manual_seed_all"]  # SB3's constructor, in the worker; it starts no device.


def test_gradient_report_does_not_initialize_or_reseed_gpu(monkeypatch):
    gpu_generator = th.Generator().manual_seed(5)
    monkeypatch.setattr(th.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(th.cuda, "get_rng_state", pytest.fail)
    model = ActorCritic("LinearPolicy", "CartPole-v1", device="cpu")
    monkeypatch.setattr(th.cuda, "default_generators", (gpu_generator,))
    monkeypatch.setattr(th.cuda, "manual_seed_all", gpu_generator.manual_seed)
    gradient_report(model, n_samples=10)
    assert gpu_generator.initial_seed() == 5


def test_stochastic_evaluation_in_one_entry_applies_to_all_algorithms():
    evaluation = EvaluationConfig(10, None, 1, 1, None, None)
    experiments = plan_experiments(
        {"a": "ars", "b": ("a2c", {"deterministic_eval": False})}, ["CartPole-v1"], evaluation
    )
    assert [experiment.evaluation.deterministic for experiment in experiments] == [False, False]


FACTORY_SOURCE = """
import functools, numpy as np, gymnasium as gym
GAIN, NAMES, UNUSED = np.array([1.0, 2.0]), {"a", "b", "c"}, 1
class Plant(gym.Env):
    noise = 0.1
    def step(self, action):
        return [GAIN * action for _ in NAMES], super().step
    @staticmethod
    def cost(x):
        return x ** 2
def build(mass, drag=0.5):
    return lambda: Plant(mass, drag)
factory = functools.partial(build(3.0), size=7)
"""


def fingerprint_script(script):
    module = type(sys)("my_script")
    exec(script, vars(module))
    return compute_fingerprint(module.factory)


@pytest.mark.parametrize(
    "old, new",
    [
        ("2.0", "2.5"),
        ("0.1", "0.2"),
        ("** 2", "** 4"),
        ("0.5", "0.6"),
        ("3.0", "3.1"),
        ("=7", "=8"),
        ("* action", "+ action"),
    ],
)
def test_fingerprint_changes_with_user_code_and_values(old, new):
    assert fingerprint_script(FACTORY_SOURCE.replace(old, new)) != fingerprint_script(FACTORY_SOURCE)


def test_fingerprint_ignores_comments_unused_values_and_set_order():
    assert fingerprint_script(
        "# a comment\n\n" + FACTORY_SOURCE.replace(", 1\n", ", 2\n").replace('"a", "b"', '"b", "a"')
    ) == fingerprint_script(FACTORY_SOURCE)


def test_fingerprint_ignores_sampling_of_class_spaces():
    class ClassSpaceEnv(TimedRewardEnv):
        action_space = gym.spaces.Box(-1, 1, (1,))

    before = compute_fingerprint(ClassSpaceEnv)
    ClassSpaceEnv().action_space.sample()
    assert compute_fingerprint(ClassSpaceEnv) == before
    ClassSpaceEnv.action_space = gym.spaces.Box(-2, 2, (1,))
    assert compute_fingerprint(ClassSpaceEnv) != before


def test_fingerprint_ignores_annotation_access():
    class AnnotatedEnv(TimedRewardEnv):
        gravity: float = 9.8

    before = compute_fingerprint(AnnotatedEnv)
    assert AnnotatedEnv.__annotations__ == {"gravity": float}
    assert compute_fingerprint(AnnotatedEnv) == before
    AnnotatedEnv.gravity = 1.6
    assert compute_fingerprint(AnnotatedEnv) != before


def test_fingerprint_ignores_values_of_package_installed_outside_site_packages(tmp_path, monkeypatch):
    """Simulate ``pip install --target``. A user's module in the same directory is still digested by value."""
    (tmp_path / "installed_module-1.dist-info").mkdir()
    (tmp_path / "installed_module-1.dist-info" / "RECORD").write_text("installed_module.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, is_tracked in (("installed_module", False), ("user_module", True)):
        (tmp_path / f"{name}.py").write_text("SIZE = 1\ndef make(): return SIZE")
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        before, module.SIZE = compute_fingerprint(module.make), 2
        assert (compute_fingerprint(module.make) != before) == is_tracked
