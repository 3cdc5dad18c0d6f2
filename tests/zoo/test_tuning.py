"""``sb3-pg train -optimize`` and the search spaces."""

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from stable_baselines3 import DDPG, PPO

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.zoo import ALGORITHMS, search

STUDY_FLAGS = "--env Constant-v0 --gym-packages my_envs --storage study.log --study-name s -n 80"


def load_trials(directory):
    return optuna.load_study(
        study_name="s", storage=JournalStorage(JournalFileBackend(str(directory / "study.log")))
    ).trials


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_diverging_trial_is_pruned_and_study_continues(algo, sb3_pg_command, tmp_path):
    sb3_pg_command(f"train --algo {algo} {STUDY_FLAGS} -optimize --n-trials 2 --env-kwargs nan_step:3")
    diverged, finished = load_trials(tmp_path)
    assert (diverged.state, finished.state, finished.value) == (TrialState.PRUNED, TrialState.COMPLETE, 5)
    assert len(finished.intermediate_values) == 5
    # The study writes its report and no run directory, which `enjoy` would select although it has no model.
    assert sorted(path.suffix for path in (tmp_path / "logs" / algo).iterdir()) == [".csv", ".pkl", ".yml"]


def test_pruner_stops_low_scoring_trial_early(sb3_pg_command, tmp_path):
    tune_command = f"train --algo ac {STUDY_FLAGS} -optimize --n-trials 1 --n-startup-trials 1"
    sb3_pg_command(f"{tune_command} --env-kwargs reward:2")
    sb3_pg_command(f"{tune_command} --env-kwargs reward:1")
    _, low_scoring_trial = load_trials(tmp_path)
    assert low_scoring_trial.state == TrialState.PRUNED and 0 < len(low_scoring_trial.intermediate_values) < 5


@pytest.mark.parametrize("policy_kwargs", ["{features: tiles}", "dict(features='tiles')"])
def test_concurrent_processes_share_study_and_trial_0_is_trainable(policy_kwargs, sb3_pg_command, tmp_path):
    entry = f"policy: LinearPolicy\n  n_timesteps: 80\n  learning_rate: lin_1e-2\n  policy_kwargs: {policy_kwargs}"
    (tmp_path / "custom.yml").write_text(f"default:\n  {entry}")
    train_command = f"train --algo ac {STUDY_FLAGS} -conf custom.yml"
    sb3_pg_command(*[f"{train_command} -optimize --n-trials 1 --optimization-log-path trials"] * 2)
    first, second = load_trials(tmp_path)
    assert first.params != second.params

    sb3_pg_command(f"{train_command} --trial-id 0")
    for path in ("trials/trial_0/best_model.zip", "logs/ac/Constant-v0_1/Constant-v0.zip"):
        model = ActorCritic.load(tmp_path / path)
        assert model.policy_kwargs == {"features": "tiles", "log_std_init": first.params["log_std_init"]}
        assert model.learning_rate(0.5) == pytest.approx(first.params["initial_learning_rate"] / 2)
        assert (model.gamma, model.trace_lambda) == (1 - first.params["one_minus_gamma"], first.params["trace_lambda"])


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_resumed_study_with_equal_seed_runs_new_trials(sampler, sb3_pg_command, tmp_path):
    command = f"train --algo ac {STUDY_FLAGS} -optimize --seed 3 --sampler {sampler}"
    for _ in range(2):
        sb3_pg_command(f"{command} --n-trials 2")
    resumed_params = [trial.params for trial in load_trials(tmp_path)]
    assert len({params["learning_rate"] for params in resumed_params}) == 4
    (tmp_path / "study.log").unlink()
    sb3_pg_command(f"{command} --n-trials 4")
    assert [trial.params for trial in load_trials(tmp_path)] == resumed_params


@pytest.mark.parametrize("algo", ["ac", "dpg -params noise_type:ornstein-uhlenbeck noise_std:0.1"])
def test_trials_run_in_threads(algo, sb3_pg_command, tmp_path):
    sb3_pg_command(f"train --algo {algo} {STUDY_FLAGS} -optimize --n-trials 4 --n-jobs 2")
    assert [(trial.state, trial.value) for trial in load_trials(tmp_path)] == [(TrialState.COMPLETE, 5)] * 4


def test_sigterm_cancels_trials_in_threads(sb3_pg_command, tmp_path):
    (tmp_path / "my_callbacks.py").write_text(
        "import signal, threading, time\n"
        "from stable_baselines3.common.callbacks import BaseCallback\n"
        "class SendSigterm(BaseCallback):\n"
        "    def _on_step(self):\n"
        "        if self.n_calls == 1:\n"
        "            time.sleep(0.5)\n"
        "            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)\n"
        "            time.sleep(0.5)\n"
        "        return True\n"
    )
    command = f"train --algo ac {STUDY_FLAGS} -optimize"
    sb3_pg_command(f"{command} --n-trials 1")
    sb3_pg_command(f"{command} --n-trials 50 --n-jobs 2 -params callback:my_callbacks.SendSigterm")
    assert [trial.state for trial in load_trials(tmp_path)] == [TrialState.COMPLETE, TrialState.FAIL, TrialState.FAIL]
    assert len(list(tmp_path.glob("logs/ac/tuned_*.yml"))) == 2


def extract_printed_command(output, name):
    (line,) = [line.strip() for line in output.splitlines() if line.startswith(f"  sb3-pg {name} ")]
    return line.removeprefix("sb3-pg ")


def test_study_writes_best_config_and_prints_working_commands(sb3_pg_command, tmp_path):
    tune_command = (
        f"train --algo ac {STUDY_FLAGS} -optimize -f 'my logs' --env-kwargs reward:2 -params policy:LinearPolicy"
    )
    tune_command += """ policy_kwargs:"dict(features='tiles')" --max-total-trials 2"""
    sb3_pg_command(tune_command)
    second_output = sb3_pg_command(tune_command)  # --max-total-trials is already reached.
    assert len(list((tmp_path / "my logs" / "ac").glob("*.yml"))) == 2
    assert "env_kwargs={'reward': 2}" in sb3_pg_command(extract_printed_command(second_output, "train"))

    compare_command = extract_printed_command(second_output, "compare") + " --seeds 1 --evaluations 1 --workers 1"
    assert "tuned_Constant-v0_2.yml" in compare_command and "seed 0: 10 after 80 steps" in sb3_pg_command(
        compare_command
    )

    best_params = max(load_trials(tmp_path), key=lambda trial: trial.value).params
    model = ActorCritic.load(tmp_path / "my logs/ac/Constant-v0_1/Constant-v0.zip")
    assert (model.num_timesteps, model.learning_rate) == (80, best_params["learning_rate"])
    assert model.policy_kwargs == {"features": "tiles", "log_std_init": best_params["log_std_init"]}


@pytest.mark.parametrize("algo", ["ppo", "ddpg"])
def test_tuned_config_of_builtin_algorithm_reproduces_trial_model(algo, sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1e6}")
    tune_command = f"train --algo {algo} {STUDY_FLAGS} -conf custom.yml -optimize --n-trials 1"
    tune_command += " --optimization-log-path trials --seed 14"
    sb3_pg_command(extract_printed_command(sb3_pg_command(tune_command), "train"))
    load_model = {"ppo": PPO, "ddpg": DDPG}[algo].load
    trial, trained = (
        load_model(tmp_path / "trials/trial_0/best_model.zip"),
        load_model(tmp_path / f"logs/{algo}/Constant-v0_1/Constant-v0.zip"),
    )
    for name in ("gamma", "batch_size", "policy_kwargs", "action_noise", "policy"):
        assert repr(getattr(trained, name)) == repr(getattr(trial, name))
    assert trained.lr_schedule(1) == trial.lr_schedule(1)


def test_unserializable_value_is_omitted_and_reported(sb3_pg_command, tmp_path):
    entry = "policy='LinearPolicy', n_timesteps=80, env_wrapper=[FlattenObservation], learning_rate=lambda _: 0.01"
    (tmp_path / "custom.py").write_text(
        f"from gymnasium.wrappers import FlattenObservation\nhyperparams = dict(default=dict({entry}))"
    )
    output = sb3_pg_command(f"train --algo ac {STUDY_FLAGS} -conf custom.py -optimize --n-trials 1")
    assert "could not be serialized: learning_rate." in output
    (saved_entry,) = yaml.safe_load((tmp_path / "logs/ac/tuned_Constant-v0_1.yml").read_text()).values()
    assert saved_entry["env_wrapper"][0].endswith(".FlattenObservation") and "learning_rate" not in saved_entry


def test_missing_trial_or_storage_reports_error(sb3_pg_command):
    tune_command = f"train --algo ac {STUDY_FLAGS}"
    assert "No trial finished" in sb3_pg_command(
        f"{tune_command} -optimize --n-trials 1 --env-kwargs nan_step:3", fails=True
    )
    assert "trial 7" in sb3_pg_command(f"{tune_command} --trial-id 7", fails=True)
    assert "needs --storage" in sb3_pg_command("train --algo ac --trial-id 0", fails=True)


VARIANTS = [
    *[(REINFORCE, dict(baseline=baseline)) for baseline in ("none", "leave_one_out", "value")],
    *[(ActorCritic, dict(critic=critic)) for critic in ("td", "gtd")],
    (ActorCritic, dict(natural=True)),
    (ActorCritic, dict(average_reward=True)),
    *[(DPG, dict(critic=critic)) for critic in ("compatible", "gq", "lstsq", "gradient", "q")],
    (DPG, dict(buffer_size=100)),
    *[(NPG, dict(critic=critic)) for critic in ("lstsq", "network")],
    *[(algorithm, dict(preset="textbook")) for algorithm in (REINFORCE, ActorCritic, DPG, NPG)],
]


class BoundarySampler(optuna.samplers.RandomSampler):
    """A sampler that returns the lower bound of every range in trial 0, and the upper bound in trial 1."""

    def sample_independent(self, study, trial, param_name, param_distribution):
        return (param_distribution.low, param_distribution.high)[trial.number]


@pytest.mark.parametrize(("algorithm", "variant"), VARIANTS)
def test_search_range_bounds_are_valid_constructor_arguments(algorithm, variant):
    """Check both bounds, because a ``ValueError`` in a constructor would abort the study."""
    untuned_model = algorithm("LinearPolicy", "Pendulum-v1", **variant)
    study = optuna.create_study(sampler=BoundarySampler())
    sampled_kwargs = [search.sample_hyperparameters(untuned_model, study.ask()) for _ in range(2)]
    assert yaml.safe_load(yaml.safe_dump(sampled_kwargs)) == sampled_kwargs
    low, high = (algorithm("LinearPolicy", "Pendulum-v1", **variant, **arguments) for arguments in sampled_kwargs)
    step_size_name = "target_kl" if algorithm is NPG else "learning_rate"
    assert getattr(low, step_size_name) < getattr(untuned_model, step_size_name) < getattr(high, step_size_name)
    if variant.get("preset"):
        assert all(
            name.endswith("learning_rate") or name in (step_size_name, "policy_kwargs") for name in sampled_kwargs[0]
        )
