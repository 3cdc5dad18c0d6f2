"""Run sb3_pg on compiled ports for time_to_target_compiled.py. Arguments: ALGORITHM ENV_ID [SEED ...]."""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml
from common import ROOT, limit_to_one_thread
from protocol import report_row, run_benchmark
from stable_baselines3.common.callbacks import BaseCallback
from training_runs import TrainingRun, open_training_run

WARM_UP_STEPS = 3000


class CheckpointStopCallback(BaseCallback):
    """A callback that calls ``should_stop`` at ``checkpoints``, and lets the compiled loop run between them."""

    def __init__(self, checkpoints: list[int], should_stop: Callable[[int], bool]):
        super().__init__()
        self.checkpoints, self.should_stop = list(checkpoints), should_stop

    def idle_steps(self) -> int:
        return (self.checkpoints[0] - self.model.num_timesteps) // self.model.n_envs - 1

    def _on_step(self) -> bool:
        return not self.should_stop(self.checkpoints.pop(0))


class Sb3PgRunner:
    def __init__(self, run: TrainingRun):
        self.model = run.model
        self.stride, self.total_timesteps = self.model.n_envs, run.manager.n_timesteps

    def train_until_stopped(self, checkpoints: list[int], should_stop: Callable[[int], bool]) -> None:
        self.model.learn(self.total_timesteps, callback=CheckpointStopCallback(checkpoints, should_stop))

    def compute_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.model.predict(observations, deterministic=True)[0]


def time_warm_up(create_runner: Callable[[int], Sb3PgRunner]) -> float:
    """Train a temporary model, check that it uses the compiled loop, and return the elapsed seconds."""
    start_time = time.perf_counter()
    runner = create_runner(0)
    runner.model.verbose = 1
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runner.train_until_stopped([WARM_UP_STEPS], lambda steps: True)
    if "in the compiled loop" not in output.getvalue():
        raise RuntimeError(f"Expected training in the compiled loop, got this output:\n{output.getvalue()}")
    return time.perf_counter() - start_time


def main() -> None:
    algo, env_id, *seeds = sys.argv[1:]
    limit_to_one_thread()
    compiled_env_id = f"sb3_pg/{env_id}"
    entry = yaml.safe_load((ROOT / "hyperparams" / f"{algo}.yml").read_text())[env_id]
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as exit_stack:
        config = Path(directory, "entry.yml")  # The Zoo's manager would select the default entry for a compiled port.
        config.write_text(yaml.safe_dump({compiled_env_id: entry}))

        def create_runner(seed: int) -> Sb3PgRunner:
            return Sb3PgRunner(exit_stack.enter_context(open_training_run(algo, compiled_env_id, seed, config=config)))

        first_seconds, second_seconds = time_warm_up(create_runner), time_warm_up(create_runner)
        report_row({"compile_seconds": first_seconds - second_seconds})
        run_benchmark(create_runner, env_id, list(map(int, seeds)), ["stable-baselines3", "numpy", "numba"])


if __name__ == "__main__":
    main()
