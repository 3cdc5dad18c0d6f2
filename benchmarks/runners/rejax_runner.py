"""Run rejax's PPO on gymnax for time_to_target_compiled.py. Arguments: ALGORITHM ENV_ID [SEED ...]."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import rejax
from common import EVAL_SEEDS
from protocol import report_row, run_benchmark

# From configs/gymnax in rejax's repository. All other hyperparameters are rejax's defaults.
PUBLISHED_HYPERPARAMS = {
    "CartPole-v1": dict(
        total_timesteps=100_000,
        agent_kwargs={"activation": "tanh"},
        num_envs=5,
        num_steps=100,
        num_epochs=5,
        num_minibatches=5,
        learning_rate=0.00075,
        max_grad_norm=0.5,
    ),
    "Pendulum-v1": dict(
        total_timesteps=150_000,
        num_envs=100,
        num_steps=100,
        num_epochs=10,
        num_minibatches=10,
        learning_rate=0.001,
        max_grad_norm=10,
        gamma=0.995,
        ent_coef=0.0,
        normalize_observations=True,
    ),
}
# Overrides that reach the target faster, from a short search on seeds 0 to 4.
TUNED_HYPERPARAMS = {
    "CartPole-v1": dict(
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (32, 32)},
        num_envs=16,
        num_steps=32,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=0.003,
        normalize_observations=True,
        normalize_rewards=True,
    ),
    "Pendulum-v1": dict(
        total_timesteps=300_000,
        agent_kwargs={"hidden_layer_sizes": (32, 32)},
        num_envs=16,
        num_steps=128,
        num_epochs=5,
        num_minibatches=16,
        learning_rate=0.003,
        gamma=0.95,
        normalize_rewards=True,
    ),
}


class CompiledPpo:
    """PPO's update loop, compiled once for all seeds and all numbers of updates."""

    def __init__(self, ppo: Any):
        self.ppo = ppo
        self.init_state = jax.jit(self._init_state)
        self.compute_actions = jax.jit(self._compute_actions)
        self.run_updates = jax.jit(self._run_updates).lower(self.init_state(jax.random.PRNGKey(0)), 1).compile()

    def _init_state(self, key: Any) -> Any:
        """Create the initial state with the dtypes that it has after an update. Some statistics start as integers."""
        state = self.ppo.init_state(key)
        updated_state = jax.eval_shape(self.ppo.train_iteration, state)
        return jax.tree.map(lambda value, template: jax.numpy.asarray(value, template.dtype), state, updated_state)

    def _run_updates(self, state: Any, update_count: int) -> Any:
        return jax.lax.fori_loop(0, update_count, lambda _, state: self.ppo.train_iteration(state), state)

    def _compute_actions(self, state: Any, observations: Any) -> Any:
        """Return the mode of the policy, which Gymnasium's Pendulum clips. rejax's ``make_act`` would sample."""
        if self.ppo.normalize_observations:
            observations = self.ppo.normalize_obs(state.obs_rms_state, observations)
        return self.ppo.actor.apply(state.actor_ts.params, observations, method="_action_dist").mode()


class RejaxRunner:
    def __init__(self, compiled_ppo: CompiledPpo, seed: int):
        self.compiled_ppo = compiled_ppo
        self.state = jax.block_until_ready(compiled_ppo.init_state(jax.random.PRNGKey(seed)))
        self.stride, self.total_timesteps = compiled_ppo.ppo.iteration_size, compiled_ppo.ppo.total_timesteps

    def train_until_stopped(self, checkpoints: list[int], should_stop: Callable[[int], bool]) -> None:
        completed_steps = 0
        for checkpoint in checkpoints:
            self.state = jax.block_until_ready(
                self.compiled_ppo.run_updates(self.state, (checkpoint - completed_steps) // self.stride)
            )
            completed_steps = checkpoint
            if should_stop(checkpoint):
                return

    def compute_actions(self, observations: np.ndarray) -> np.ndarray:
        # Pad the batch to a fixed shape, so that JAX compiles it once.
        batch = np.resize(observations, (len(EVAL_SEEDS), observations.shape[1]))
        return np.asarray(self.compiled_ppo.compute_actions(self.state, batch))[: len(observations)]


def main() -> None:
    algo, env_id, *seeds = sys.argv[1:]
    hyperparams = PUBLISHED_HYPERPARAMS[env_id] | {"ppo": {}, "ppo_tuned": TUNED_HYPERPARAMS[env_id]}[algo]
    start_time = time.perf_counter()
    compiled_ppo = CompiledPpo(rejax.PPO.create(env=env_id, **hyperparams))
    report_row({"compile_seconds": time.perf_counter() - start_time})
    run_benchmark(
        lambda seed: RejaxRunner(compiled_ppo, seed), env_id, list(map(int, seeds)), ["rejax", "gymnax", "jax"]
    )


if __name__ == "__main__":
    main()
