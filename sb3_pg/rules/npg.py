"""The natural policy gradient in batches (Kakade 2001; Rajeswaran et al. 2017): θ += sqrt(2 KL / gᵀF⁻¹g) F⁻¹g.

g is the mean of A ψ. ``npg_critics.py`` has the two ways of estimating the advantages A.
"""

import math
from typing import Any

import numpy as np

from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.linear_solvers import compute_natural_step
from sb3_pg.rules import Learner, learner
from sb3_pg.rules.base import BatchRule
from sb3_pg.settings import NPGSettings

#: The line search halves a step until it improves the objective with a KL within this multiple of the target.
_MAX_KL_RATIO = 1.5
_MAX_LINE_SEARCH_STEPS = 10
#: Below this ratio of the advantages' standard deviation to its mean over the run, the step shrinks in proportion.
_MIN_ADVANTAGE_STD_RATIO = 0.25


class NaturalGradient(BatchRule):
    actor: Learner = learner("actor", plain=True)
    #: The standard deviation of the advantages, averaged over ``batch_count`` batches.
    mean_advantage_std: float = 0.0
    batch_count: int = 0
    skipped_updates: int = 0

    def compute_advantages(self, config: NPGSettings, batch: Batch) -> np.ndarray:
        """Update the critic, and return the advantages of ``batch``, of shape (batch.count,)."""
        raise NotImplementedError

    def learn(self, config: NPGSettings, batch: Batch) -> None:
        actor, pi, actions = self.runtime.actor, self.runtime.distribution, batch.get_column("actions")
        advantages = self.compute_advantages(config, batch)
        target_kl, advantage_std = config.target_kl * self.actor.pace**2, 1.0
        if config.normalize_advantage:
            target_kl *= self.update_step_scale(advantages.std()) ** 2
            advantage_std = advantages.std() or 1.0
            advantages = (advantages - advantages.mean()) / advantage_std
        discount = config.gamma ** batch.get_column("times") if config.discount_updates else np.ones(batch.count)
        weights = discount / (discount.sum() or 1.0)

        x = self.runtime.encode_actor(batch.get_column("observations"))
        tape = actor.get_shared_tape(batch.count)
        y = tape.run(x).copy()
        score, log_pi = pi.compute_score(self.apply_masks(y, batch), actions)
        c = (weights * advantages)[:, None] * score
        if config.ent_coef:
            c += config.ent_coef * weights[:, None] * pi.compute_entropy_gradient(y)
        for factor, factor_c in pi.split_outputs(c):
            if isinstance(factor, Gaussian) and not self.actor.held:
                factor_c[:, factor.width :] *= config.std_weight  # Its outputs are [μ, log σ].
        g = actor.create_gradient_buffer()
        tape.pullback(c.astype(self.dtype), g)  # g = Σ weight × A ψ
        if self.actor.held:  # The gradient report reads an unweighted mean over steps, in the critic's unit.
            scale = float(discount.mean() * advantage_std / self.runtime.return_scale.get_unit())
            self.actor.ascend_along(0.0, g.data[0] * scale)
            return
        step = math.sqrt(target_kl) * compute_natural_step(
            actor, tape, y, pi, weights, g.dense()[0], config.cg_damping, config.cg_max_steps
        )

        theta = actor.get_weights().copy()
        for _ in range(_MAX_LINE_SEARCH_STEPS if step.any() else 0):  # TRPO's line search.
            with np.errstate(all="ignore"):  # A step that overflows fails the check.
                new_y = self.apply_masks(actor.evaluate_with_weights(theta + step, x), batch)
                kl = weights @ pi.compute_kl(y, new_y)
                if kl <= _MAX_KL_RATIO * target_kl:
                    surrogate_gain = (np.exp(pi.compute_score(new_y, actions)[1] - log_pi) - 1) * advantages
                    entropy_gain = config.ent_coef * (pi.entropy(new_y) - pi.entropy(y)) if config.ent_coef else 0
                    if weights @ (surrogate_gain + entropy_gain) > 0:
                        actor.assign_weights(theta + step)
                        self.metrics["kl"], self.actor.length = kl, math.sqrt(step @ step)
                        return
            step = step / 2
        self.skipped_updates += 1
        self.metrics["kl"] = self.actor.length = 0.0

    def apply_masks(self, y: np.ndarray, batch: Batch) -> np.ndarray:
        """Mask the preferences of invalid actions in ``y`` in place, and return it."""
        if batch.masks.shape[1]:
            self.runtime.distribution.apply_mask(y, batch.get_column("masks"))
        return y

    def update_step_scale(self, advantage_std: float) -> float:
        """Add ``advantage_std`` to its running mean, and return a factor in [0, 1] for the step size.

        The factor is below 1 only if ``advantage_std`` is far below that mean. Once a task is solved, the advantages
        are the critic's noise, and full-size steps would degrade the policy.
        """
        self.batch_count += 1
        self.mean_advantage_std += (advantage_std - self.mean_advantage_std) / self.batch_count
        threshold = _MIN_ADVANTAGE_STD_RATIO * self.mean_advantage_std
        return min(1.0, advantage_std / threshold) if self.mean_advantage_std else 1.0

    def figures(self) -> dict[str, Any]:
        return {**self.metrics, "skipped_updates": self.skipped_updates}
