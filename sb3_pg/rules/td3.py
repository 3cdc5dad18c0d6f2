"""DDPG with twin critics (TD3; Fujimoto, van Hoof & Meger 2018). Both regress on the minimum of their two targets.

The actor maximises the critic's approximation error along with its value, so a single critic overestimates.
"""

from typing import Any

import numpy as np

from sb3_pg.estimators.deterministic import ActionValue
from sb3_pg.jit import Table
from sb3_pg.optimizers.target_weights import TargetWeights
from sb3_pg.rules import Learner, Transition, learner
from sb3_pg.rules.ddpg import Ddpg
from sb3_pg.rules.fields import action_value, target_weights


class Td3(Ddpg):
    twin: Learner = learner("twin")
    twin_target: TargetWeights = target_weights("twin")
    twin_q: ActionValue = action_value("twin")
    target_twin_q: ActionValue = action_value("twin", target="twin_target")

    def update_critics(self, config: Any, transition: Transition, next_action: Table, tau: float) -> None:
        self.critic_target.refresh_weights()
        self.twin_target.refresh_weights()
        next_q = np.minimum(
            self.target_q.compute_values(transition.next_x, next_action),
            self.target_twin_q.compute_values(transition.next_x, next_action),
        )
        target = transition.reward + config.gamma * transition.continues * next_q  # R + γ min(Q₁⁻, Q₂⁻)(S', A')
        self.fit_critic(config, transition, target)
        twin_delta = target - self.twin_q.compute_values(transition.x, transition.action)
        self.twin.ascend(config.critic_learning_rate, self.twin_q.gradient, twin_delta)
        self.critic_target.apply_polyak_update(tau)
        self.twin_target.apply_polyak_update(tau)
