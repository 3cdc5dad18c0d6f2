"""Training that a signal interrupts, and ``enjoy`` on the run directories of interrupted runs."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3 import A2C

from sb3_pg import ActorCritic
from sb3_pg.zoo.signals import InterruptibleSubprocVecEnv, convert_sigterm_to_sigint

ENV_FLAGS = "--env Sigterm-v0 --gym-packages my_envs"
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")


@requires_posix
def test_sigterm_during_step_saves_same_weights_as_run_of_equal_length(sb3_pg_command, tmp_path):
    train_command = f"train --algo ac {ENV_FLAGS} --seed 0 -params normalize:true"
    sb3_pg_command(
        f"{train_command} -n 1000 --env-kwargs sigterm_step:23 -f stopped", f"{train_command} -n 23 -f complete"
    )
    stopped, complete = (
        ActorCritic.load(tmp_path / f"{name}/ac/Sigterm-v0_1/Sigterm-v0.zip") for name in ("stopped", "complete")
    )
    assert stopped.num_timesteps == 23
    th.testing.assert_close(stopped.policy.state_dict(), complete.policy.state_dict(), rtol=0, atol=0)
    assert "Mean reward: 5.00" in sb3_pg_command(f"enjoy --algo ac {ENV_FLAGS} -f stopped -n 10 --no-render")


@requires_posix
def test_sigterm_saves_builtin_zoo_algorithm(sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1000}")
    sb3_pg_command(f"train --algo a2c {ENV_FLAGS} -conf custom.yml --env-kwargs sigterm_step:8")
    assert A2C.load(tmp_path / "logs/a2c/Sigterm-v0_1/Sigterm-v0.zip").num_timesteps == 7


@requires_posix
def test_sigterm_ends_study_and_writes_report(sb3_pg_command, tmp_path):
    tuning_flags = "-optimize --n-trials 9 -n 20 --n-evaluations 1 --eval-episodes 1"
    output = sb3_pg_command(f"train --algo ac {ENV_FLAGS} {tuning_flags} --env-kwargs sigterm_step:30")
    assert "Value:  5.0" in output
    (report,) = tmp_path.glob("logs/ac/*.csv")
    assert re.findall("COMPLETE|FAIL|RUNNING", report.read_text()) == ["COMPLETE", "FAIL"]


@requires_posix
def test_sigterm_during_save_is_ignored(sb3_pg_command, tmp_path):
    (tmp_path / "sigterm_on_save.py").write_text(
        "import signal, sb3_pg\n"
        "save = sb3_pg.ActorCritic.save\n"
        "sb3_pg.ActorCritic.save = lambda *args: (signal.raise_signal(signal.SIGTERM), save(*args))\n"
    )
    sb3_pg_command(f"train --algo ac {ENV_FLAGS} sigterm_on_save -n 10")
    assert ActorCritic.load(tmp_path / "logs/ac/Sigterm-v0_1/Sigterm-v0.zip").num_timesteps == 10


def test_sigterm_interrupts_process_that_ignores_sigint_and_restores_handlers():
    original_handlers = signal.signal(signal.SIGINT, signal.SIG_IGN), signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(KeyboardInterrupt), convert_sigterm_to_sigint():
            signal.raise_signal(signal.SIGTERM)
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == (
            signal.SIG_IGN,
            original_handlers[1],
        )
    finally:
        signal.signal(signal.SIGINT, original_handlers[0])


def test_sigterm_conversion_is_noop_outside_main_thread():
    get_handler = convert_sigterm_to_sigint()(lambda: signal.getsignal(signal.SIGTERM))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(get_handler).result() == signal.getsignal(signal.SIGTERM)


@pytest.mark.skipif(sys.platform != "linux", reason="forks after torch's import")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_close_succeeds_after_worker_is_terminated():
    env = InterruptibleSubprocVecEnv([lambda: gym.make("CartPole-v1")], start_method="fork")
    (worker,) = env.processes
    worker.terminate()
    worker.join()
    env.close()
    assert worker.exitcode == -signal.SIGTERM


def test_enjoy_lists_available_models_if_latest_run_has_no_final_model(sb3_pg_command, tmp_path):
    run_flags = "--algo ac --env Constant-v0 --gym-packages my_envs"
    sb3_pg_command(f"train {run_flags} -n 10 --env-kwargs reward:1")
    sb3_pg_command(f"train {run_flags} -n 10 --env-kwargs reward:2 --eval-freq 5 --save-freq 5")
    (tmp_path / "logs/ac/Constant-v0_2/Constant-v0.zip").unlink()
    output = sb3_pg_command(f"enjoy {run_flags}", fails=True)
    assert "Train first" not in output
    outputs = [
        sb3_pg_command(f"enjoy {run_flags} -n 10 --no-render {flags}") for flags in re.findall("`(.*?)`", output)
    ]
    assert re.findall(r"Mean reward: (\d+)", "".join(outputs)) == ["5", "10", "10"]
