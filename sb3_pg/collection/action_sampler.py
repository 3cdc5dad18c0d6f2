"""Action selection, from the actor's encoded input to actions, scores and importance ratios."""

import math
from typing import Any

import numpy as np

from sb3_pg.approximators.gradients import Gradient
from sb3_pg.collection.behavior_policy import BehaviorPolicy
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.deterministic import Deterministic
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import Callback, Floats, Matrix, Record, copy, kernel

#: The number of recent steps of each environment over which the logged entropy is averaged.
_HISTORY_STEPS = 256


class OutputHistory(Record):
    """A ring buffer of the actor's outputs, of shape (``_HISTORY_STEPS`` × n_envs, outputs)."""

    ring_buffer: Matrix
    step_count: int

    @kernel
    def add_outputs(self, y: Matrix) -> None:
        """Append one step's outputs ``y``, of shape (n_envs, outputs)."""
        start_row = self.step_count % _HISTORY_STEPS * len(y)
        copy(y, self.ring_buffer[start_row : start_row + len(y)])
        self.step_count += 1

    def get_recent_outputs(self) -> np.ndarray:
        """Return a view of the filled rows, in storage order."""
        return self.ring_buffer[: self.step_count * (len(self.ring_buffer) // _HISTORY_STEPS)]


class BehaviorSampler(Record):
    """Samples actions from a behaviour policy b instead of the policy π."""

    #: b in the actor's output space, of shape (n_envs, outputs). ``refresh_outputs`` updates it unless b is constant.
    behavior_outputs: Matrix
    refresh_outputs: Callback
    y: Matrix
    score: Matrix
    #: The count, the sum and the sum of squares of the ratios since the last log.
    ratio_moments: Floats

    @kernel
    def select_actions(
        self, step: VecStepData, distribution: Distribution, generator: RandomGenerator, log_b: Floats
    ) -> None:
        """Sample ``step.actions`` from b, and write ln b(A|S) to ``log_b``, of shape (n_envs,)."""
        self.refresh_outputs()
        copy(self.behavior_outputs, self.y)
        if step.uses_masks:
            distribution.apply_mask(self.y, step.masks)
        distribution.sample(self.y, generator, step.actions)
        distribution.write_score(self.y, step.actions, self.score, log_b)

    @kernel
    def write_ratios(self, log_pi: Floats, log_b: Floats, ratios: Floats) -> None:
        """Write ρ = π/b to ``ratios``, of shape (n_envs,), and accumulate its moments."""
        for i in range(len(ratios)):
            ratios[i] = math.exp(log_pi[i] - log_b[i])
            self.ratio_moments[0] += 1
            self.ratio_moments[1] += ratios[i]
            self.ratio_moments[2] += ratios[i] * ratios[i]


class ActionSampler(Record):
    """Samples the actions, and records their scores, log-probabilities and importance ratios."""

    step: VecStepData
    x: Matrix
    score: Gradient
    distribution: Distribution
    generator: RandomGenerator
    outputs: OutputHistory
    off_policy: bool
    behavior: BehaviorSampler
    #: ln π(A|S), ln b(A|S) of the policy b that acted, and ρ = π/b. Each has shape (n_envs,).
    log_pi: Floats
    log_b: Floats
    ratios: Floats

    def __init__(self, policy: PolicyInterface, step: VecStepData, generator: RandomGenerator, behavior_policy: Any):
        runtime, n_envs, dtype = policy.runtime(), len(step.obs), step.dtype
        distribution = runtime.make_distribution(math.exp(runtime.log_std_init))
        y, score, c = np.zeros((3, n_envs, distribution.outputs), dtype)
        behavior = BehaviorSampler(dtype, y=y, score=score, ratio_moments=np.zeros(3))
        if behavior_policy is not None:
            behavior_source = BehaviorPolicy(behavior_policy, policy, step, distribution.outputs)
            behavior.behavior_outputs = behavior_source.y
            if callable(behavior_policy):
                behavior.refresh_outputs = behavior_source.refresh_outputs
        log_pi = np.zeros(n_envs)
        super().__init__(
            dtype,
            step=step,
            x=np.zeros((n_envs, runtime.encode_actor.size), dtype),
            score=Gradient(runtime.actor.create_tape(n_envs), c, step.valid_mask),
            distribution=distribution,
            generator=generator,
            outputs=OutputHistory(dtype, ring_buffer=np.empty((_HISTORY_STEPS * n_envs, distribution.outputs), dtype)),
            off_policy=behavior_policy is not None,
            behavior=behavior,
            log_pi=log_pi,
            log_b=log_pi if behavior_policy is None else np.zeros(n_envs),
            ratios=np.ones(n_envs),
        )

    @kernel
    def select_actions(self) -> None:
        """Run the actor on ``x``, and write ``step.actions``, ``score``, ``log_pi``, ``log_b`` and ``ratios``."""
        step, distribution = self.step, self.distribution
        y = self.score.tape.run(self.x)
        if step.uses_masks:
            distribution.apply_mask(y, step.masks)
        self.outputs.add_outputs(y)
        if self.off_policy:
            self.behavior.select_actions(step, distribution, self.generator, self.log_b)
        else:
            distribution.sample(y, self.generator, step.actions)
        distribution.write_score(y, step.actions, self.score.c, self.log_pi)
        if self.off_policy:
            self.behavior.write_ratios(self.log_pi, self.log_b, self.ratios)

    def collect_metrics(self) -> dict[str, Any]:
        """Return the mean entropy and standard deviation of the recent action distributions, where they are defined."""
        distribution, y = self.distribution, self.outputs.get_recent_outputs()
        if isinstance(distribution, Deterministic):
            return {} if len(distribution.noise) else {"std": distribution.noise_scale * distribution.std}
        if not len(y):
            return {}
        metrics = {"entropy": distribution.entropy(y).mean()}
        for factor, factor_y in distribution.split_outputs(y):
            if isinstance(factor, Gaussian):
                metrics["std"] = np.exp(factor.get_log_std(factor_y)).mean()
        return metrics
