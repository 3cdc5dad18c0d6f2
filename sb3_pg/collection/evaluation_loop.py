"""The compiled loop that runs evaluation episodes."""

from sb3_pg.collection.backends.base import EnvBackend
from sb3_pg.collection.predictor import Predictor
from sb3_pg.jit import Indices, Record, copy, kernel


class EvaluationLoop(Record):
    """Runs a ``Predictor`` on the environments without learning."""

    predictor: Predictor
    environment: EnvBackend
    is_stochastic: bool
    #: The number of episodes that each environment has yet to finish.
    remaining_episodes: Indices

    @kernel
    def run(self, step_count: int) -> None:
        """Take up to ``step_count`` steps of every environment, stopping once no episodes remain."""
        predictor, step = self.predictor, self.environment.step
        for _ in range(step_count):
            if step.uses_masks:
                self.environment.read_masks()
                copy(step.masks, predictor.masks)
            copy(step.obs, predictor.obs)
            predictor.compute_actions(self.is_stochastic, step.uses_masks)
            copy(predictor.actions, step.actions)
            self.environment.step_envs()
            is_finished = True
            for i in range(len(self.remaining_episodes)):
                self.remaining_episodes[i] -= step.dones[i]
                is_finished &= self.remaining_episodes[i] <= 0
            step.prepare_next_step()
            if is_finished:
                break
