"""Train a model up to a budget, and evaluate it periodically."""

import contextlib
import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

# torch imports this at its first gradient, which would cost a worker's first run half a second.
import torch.fx.experimental.symbolic_shapes  # noqa: F401
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_pg.compare.execution.clock import TrainingClock, use_timed_schedules
from sb3_pg.compare.records import EvaluationConfig, RunResult
from sb3_pg.generators import preserve_global_generators, seed_global_generators
from sb3_pg.loop.evaluation import run_compiled_evaluation
from sb3_pg.policies import Policy
from sb3_pg.zoo.masked_model import ActionMaskedModel

#: The maximum number of weight snapshots under a budget in seconds, so the evaluated one is 1/500 of the budget old.
_MAX_SNAPSHOTS = 500


class _BudgetExhaustedError(Exception):
    """Raised to stop training, because ARS ignores a callback that returns False."""


def bind_action_masks(model: Any, env: VecEnv) -> Any:
    """Return an object whose ``predict`` applies the action masks of ``env``, or ``model`` if it accepts none."""
    return ActionMaskedModel(model, env) if "action_masks" in inspect.signature(model.predict).parameters else model


class PeriodicEvaluator(BaseCallback):
    """
    Evaluate the policy before training and at evenly spaced evaluation points, the last of which is the budget.

    Each evaluation uses the latest policy that existed at its point. An update that required more steps or ended later
    is excluded, regardless of the algorithm's batch size.
    """

    def __init__(
        self,
        evaluation: EvaluationConfig,
        eval_env: VecEnv,
        eval_seed: int,
        run: RunResult,
        report_progress: Callable[[float], None],
    ) -> None:
        super().__init__()
        self.evaluation, self.eval_env, self.run, self.report_progress = evaluation, eval_env, run, report_progress
        self.eval_seed = eval_seed
        self.budget = evaluation.n_timesteps or evaluation.seconds or 0
        self.eval_points = [
            self.budget * index / evaluation.evaluations for index in range(evaluation.evaluations, 0, -1)
        ]
        self.clock = TrainingClock()
        self.returns: list[list[float]] = []
        self.lengths: list[list[int]] = []
        self._snapshot: tuple[int, dict[str, Any]] = (0, {})
        self._has_time_budget = evaluation.seconds is not None
        #: ``on_step`` returns immediately until this many steps or seconds have elapsed.
        self._next_check = 0.0
        #: The steps and the seconds at the latest call of ``idle_steps``.
        self._last_idle_query = 0, 0.0

    def train_model(self, model: BaseAlgorithm, callbacks: list[BaseCallback]) -> None:
        """Train ``model``, and leave it with the policy of the last evaluation point."""
        self.model = model
        self._record_evaluation(0, 0.0)
        with contextlib.ExitStack() as stack:
            if self._has_time_budget:
                self._snapshot = (0, deepcopy(model.policy.state_dict()))
                stack.enter_context(use_timed_schedules(model, self.clock, self.budget))
            with self.clock.measure_time(), contextlib.suppress(_BudgetExhaustedError):
                model.learn(self.evaluation.n_timesteps or 2**62, callback=[*callbacks, self] if callbacks else self)
        # Evaluate at the remaining points: the last one, and any that a user's callback prevented by stopping training.
        while self.eval_points:
            self._record_evaluation(
                min(model.num_timesteps, self.evaluation.n_timesteps or model.num_timesteps), self.clock()
            )
            self.eval_points.pop()
        self.run.cpu_share = self.clock.cpu_seconds / self.clock.wall_seconds

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """Ignore ``locals_``: they are unused, and copying them at every step would count as training time."""

    def idle_steps(self) -> int:
        """
        Return the number of vectorized steps that an sb3_pg algorithm may take before the next callback.

        Under a budget in seconds, that is half of the estimated steps to the next evaluation point, so snapshots become
        more frequent near it. On a slow machine, stopping for every snapshot would cost more than the steps in between.
        """
        steps = self.model.num_timesteps
        if not self._has_time_budget:
            return int((self._next_check - steps) // self.model.n_envs)
        self.on_step()
        now, (previous_steps, previous_seconds) = self.clock(), self._last_idle_query
        self._last_idle_query = steps, now
        steps_per_second = (steps - previous_steps) / (now - previous_seconds or math.inf)
        max_steps = max(steps / 16, 200)  # The rate can drop at any step, as when replay begins.
        return int(min((self.eval_points[-1] - now) * steps_per_second / 2, max_steps) // self.model.n_envs)

    def on_step(self) -> bool:
        """Return after one comparison on most steps, because a training step may take only microseconds."""
        if (self.clock() if self._has_time_budget else self.model.num_timesteps) > self._next_check:
            return self._on_step()
        return True

    def _on_step(self) -> bool:
        with self.clock:
            if self._has_time_budget:
                self._check_time_budget()
            else:
                self._check_step_budget()
        return True

    def _check_step_budget(self) -> None:
        """Evaluate at each point that the step count has passed."""
        # Batch algorithms invoke callbacks before updating, so the step after a point still has that point's policy.
        while self.model.num_timesteps > self.eval_points[-1]:
            self._complete_eval_point(int(self.eval_points[-1]), self.clock())
        self._next_check = self.eval_points[-1]

    def _check_time_budget(self) -> None:
        """Snapshot the weights, and evaluate the previous snapshot at each point that the clock has passed."""
        now, (steps, weights) = self.clock(), self._snapshot
        policy = self.model.policy
        self._snapshot = (self.model.num_timesteps, deepcopy(policy.state_dict()))
        if now > self.eval_points[-1]:
            policy.load_state_dict(weights)
            while now > self.eval_points[-1]:
                self._complete_eval_point(steps, self.eval_points[-1])
            policy.load_state_dict(self._snapshot[1])
        self._next_check = min(self.eval_points[-1], now + self.budget / _MAX_SNAPSHOTS)

    def _complete_eval_point(self, steps: int, seconds: float) -> None:
        """Evaluate the policy and report progress. Stop training after the last point."""
        self._record_evaluation(steps, seconds)
        self.report_progress(self.eval_points.pop() / self.budget)
        if not self.eval_points:
            raise _BudgetExhaustedError

    def _record_evaluation(self, steps: int, seconds: float) -> None:
        """Run the evaluation episodes, and append their mean return to the run's result."""
        model, env = self.model, self.eval_env
        if model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, env)
        with preserve_global_generators():
            seed_global_generators(self.eval_seed)
            env.seed(self.eval_seed)
            if isinstance(model.policy, Policy):
                model.policy.rng = np.random.default_rng(self.eval_seed)
            compiled_result = run_compiled_evaluation(model, env, env.num_envs, bool(self.evaluation.deterministic))
            result: Any = compiled_result or evaluate_policy(
                bind_action_masks(model, env),
                env,
                env.num_envs,
                deterministic=bool(self.evaluation.deterministic),
                return_episode_rewards=True,
            )
        returns, lengths = result
        if not np.isfinite(returns).all():
            raise ValueError(
                f"Expected finite evaluation returns at step {steps:,}, got {np.asarray(returns).tolist()}"
            )
        self.returns.append(returns)
        self.lengths.append(lengths)
        self.run.steps.append(int(steps))
        self.run.seconds.append(seconds)
        self.run.scores.append(float(np.mean(returns)))
