"""Run RLtools on its C++ pendulum for time_to_target_compiled.py. Arguments: ALGORITHM ENV_ID [SEED ...]."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import rltools
from protocol import report_row, run_benchmark

PENDULUM_SPEC = {"path": str(Path(__file__).resolve().parent), "observation_dim": 3, "action_dim": 1}
MAX_TORQUE = 2.0
# The interface's defaults, with the budgets and PPO's values from src/rl/zoo/pendulum-v1 in RLtools' repository.
# The Python interface cannot enable the observation normalization that PPO uses there.
HYPERPARAMS = {
    "sac": dict(STEP_LIMIT=20_000),
    "td3": dict(STEP_LIMIT=20_000),
    "ppo": dict(
        TOTAL_STEP_LIMIT=1_000_000,
        N_ENVIRONMENTS=8,
        ON_POLICY_RUNNER_STEPS_PER_ENV=128,
        BATCH_SIZE=128,
        N_EPOCHS=1,
        GAMMA=0.9,
        INITIAL_ACTION_STD=2.0,
        ACTION_ENTROPY_COEFFICIENT=0.0,
        ACTOR_HIDDEN_DIM=32,
        CRITIC_HIDDEN_DIM=32,
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
    ),
}
# Overrides that reach the target faster, from a search on seeds 0 to 4. No override that was tried helped PPO.
TUNED_HYPERPARAMS = dict(
    ACTOR_BATCH_SIZE=32,
    CRITIC_BATCH_SIZE=32,
    ACTOR_HIDDEN_DIM=32,
    CRITIC_HIDDEN_DIM=32,
    GAMMA=0.98,
    CRITIC_POLYAK=0.97,
    OPTIMIZER_ALPHA=5e-3,
)
HYPERPARAMS["sac_tuned"] = HYPERPARAMS["sac"] | TUNED_HYPERPARAMS
HYPERPARAMS["td3_tuned"] = HYPERPARAMS["td3"] | TUNED_HYPERPARAMS | dict(ACTOR_POLYAK=0.97, EXPLORATION_NOISE=0.3)


class RltoolsRunner:
    def __init__(self, module: Any, hyperparams: dict[str, Any], seed: int):
        self.state = module.State(seed)
        self.stride = hyperparams.get("N_ENVIRONMENTS", 1) * hyperparams.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)
        self.total_timesteps = hyperparams.get("STEP_LIMIT") or hyperparams["TOTAL_STEP_LIMIT"]

    def train_until_stopped(self, checkpoints: list[int], should_stop: Callable[[int], bool]) -> None:
        step, completed_steps = self.state.step, 0
        for checkpoint in checkpoints:
            for _ in range((checkpoint - completed_steps) // self.stride):
                step()
            completed_steps = checkpoint
            if should_stop(checkpoint):
                return

    def compute_actions(self, observations: np.ndarray) -> np.ndarray:
        return MAX_TORQUE * np.array([self.state.action(observation) for observation in observations])


def main() -> None:
    algo, env_id, *seeds = sys.argv[1:]
    hyperparams = HYPERPARAMS[algo]
    build_module = getattr(rltools, algo.removesuffix("_tuned").upper())
    start_time = time.perf_counter()
    module = build_module(PENDULUM_SPEC, interface_name=f"pendulum_{algo}", enable_evaluation=False, **hyperparams)
    report_row({"compile_seconds": time.perf_counter() - start_time})
    run_benchmark(
        lambda seed: RltoolsRunner(module, hyperparams, seed), env_id, list(map(int, seeds)), ["rltools", "mkl"]
    )


if __name__ == "__main__":
    main()
