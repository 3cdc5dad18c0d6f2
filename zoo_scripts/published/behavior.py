"""Off-PAC's behavior policy in Silver et al.: a Gaussian with a fixed σ, centered on the target policy's mean.

As a ``behavior_policy`` function it would be called in Python at every step, which is many times slower.
"""

from sb3_pg import ActorCritic
from sb3_pg.approximators import Tape
from sb3_pg.collection.action_sampler import BehaviorSampler
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import Floats, kernel


class ActorCenteredBehavior(BehaviorSampler):
    #: The actor's tape, which contains the forward pass for the current observations.
    actor: Tape

    @kernel
    def select_actions(
        self, step: VecStepData, distribution: Distribution, draws: RandomGenerator, log_b: Floats
    ) -> None:
        for i in range(len(self.y)):
            for j in range(distribution.width):
                self.y[i, j] = self.actor.outputs[i, j]
        distribution.sample(self.y, draws, step.actions)
        distribution.write_score(self.y, step.actions, self.score, log_b)


def center_behavior_on_actor(model: ActorCritic) -> None:
    """Center a constant ``behavior_policy`` on the actor's mean and keep its σ. Rebuilding the collector reverts it."""
    sampler = model.collector.sampler
    constant = sampler.behavior
    sampler.behavior = ActorCenteredBehavior(
        constant.dtype,
        y=constant.behavior_outputs,
        score=constant.score,
        ratio_moments=constant.ratio_moments,
        actor=sampler.score.tape,
    )
