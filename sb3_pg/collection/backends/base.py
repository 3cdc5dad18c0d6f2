"""The interface between the step loop and the environments, and its implementation for Python environments."""

from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.action_scaling import unscale_actions
from sb3_pg.jit import Callback, Float32Matrix, IndexMatrix, Record, Table, copy, kernel


class EnvBackend(Record):
    """A vector of environments with automatic resets, which reads and writes a ``VecStepData``."""

    supports_any_dtype = True
    step: VecStepData

    @kernel
    def read_masks(self) -> None:
        """Write each environment's action mask to ``step.masks``."""
        raise NotImplementedError

    @kernel
    def step_envs(self) -> None:
        """Apply ``step.actions``, and write ``rewards`` and ``post_reset_obs``.

        For each episode that ends, also write ``dones``, ``terminated`` and ``next_obs``.
        """
        raise NotImplementedError

    @kernel
    def reset(self) -> None:
        """Reset every environment, and write ``step.obs`` and ``step.episode_starts``."""
        raise NotImplementedError


class PythonEnvBackend(EnvBackend):
    """Steps Python environments, with one callback from compiled code for each step."""

    scaling_constants: Table
    rounds_actions: bool
    #: The actions in the environment's units, as floats and as integers.
    actions: Table
    integer_actions: IndexMatrix
    #: The buffer for the next observations of a float32 space. It is empty if Python writes to ``step`` directly.
    float32_observations: Float32Matrix
    call_masks: Callback
    call_step: Callback
    call_reset: Callback

    @kernel
    def read_masks(self) -> None:
        self.call_masks()

    @kernel
    def step_envs(self) -> None:
        unscale_actions(self.step.actions, self.scaling_constants, self.rounds_actions, self.actions)
        copy(self.actions, self.integer_actions)
        self.call_step()
        if len(self.float32_observations):
            copy(self.float32_observations, self.step.post_reset_obs)

    @kernel
    def reset(self) -> None:
        self.call_reset()
