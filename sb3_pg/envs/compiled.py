"""The base class of environments that are written in NumPy and compiled by Numba."""

import warnings
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pg.envs.base import StepResult

if TYPE_CHECKING:
    from sb3_pg.envs.compiler.dynamics import Dynamics


class CompiledEnv(gym.Env):
    """A Gymnasium environment that sb3_pg's algorithms can also step without returning to Python.

    A subclass sets ``observation_space`` and ``action_space``, and implements ``start`` and ``transition``. It may
    override ``observe``. For discrete actions it may define ``mask(state)``, which returns whether each action is
    valid. These methods may read numbers and arrays on ``self``; a new value takes effect at the next step. Every value
    that changes within an episode must be part of the state, which is a number or an array.
    """

    #: Set it to False to run the methods in the interpreter, for example under a debugger.
    compiles = True
    #: The current state, or None before the first reset.
    state: Any = None
    _dynamics: Dynamics | None = None

    def start(self, rng: np.random.Generator) -> Any:
        """Return the initial state of an episode, using ``rng`` for any sampling."""
        raise NotImplementedError

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        """Return the next state, the reward, and whether the episode terminated.

        :param action: An integer for a ``Discrete`` space, a float64 array for a ``Box``, and otherwise an int64 array.
        """
        raise NotImplementedError

    def observe(self, state: Any, rng: np.random.Generator) -> Any:
        """Return the observation of ``state``. The default is the state itself."""
        return state

    def compiled_dynamics(self) -> Dynamics:
        """Return the compiled methods, synchronized with the current parameters, random generator and state."""
        if self._dynamics is None or not self._dynamics.sync_values(self):
            from sb3_pg.envs.compiler.dynamics import create_dynamics  # Importing Numba takes a second.

            self._dynamics = create_dynamics(self, self._dynamics)
        return self._dynamics

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and return its first observation and an empty ``info``.

        :param options: Parameter values, by attribute name, that apply during this reset only.
        """
        super().reset(seed=seed)
        options = dict(options or {})
        for name in list(options):
            if not hasattr(self, name) or isinstance(getattr(type(self), name, None), property):
                del options[name]  # The option may be intended for a wrapper, so only warn.
                warnings.warn(f"{type(self).__name__} has no parameter {name!r} that can be set", stacklevel=2)
        original_values = {name: vars(self)[name] for name in options if name in vars(self)}
        self.state = None
        try:
            vars(self).update(options)
            dynamics = self.compiled_dynamics()
            dynamics.call_compiled(dynamics.start_episode)
        finally:
            for name in options:
                del vars(self)[name]
            vars(self).update(original_values)
        return self._finish_step(dynamics), {}

    def step(self, action: Any) -> StepResult:
        if self.state is None:
            raise gym.error.ResetNeeded("Cannot call step() before reset()")
        dynamics = self.compiled_dynamics()
        dynamics.set_action(action, self.action_space)
        dynamics.call_compiled(dynamics.take_step)
        return self._finish_step(dynamics), dynamics.reward, dynamics.terminated, False, {}

    def _finish_step(self, dynamics: Dynamics) -> Any:
        """Copy the state from ``dynamics``, render in human mode, and return a copy of the observation."""
        self.state = dynamics.copy_state()
        if self.render_mode == "human":
            self.render()
        is_discrete = isinstance(self.observation_space, spaces.Discrete)
        return dynamics.observation_buffer.item() if is_discrete else dynamics.observation_buffer.copy()

    @property
    def action_masks(self) -> Any:
        """The ``action_masks()`` method of sb3-contrib's protocol. It exists only if the subclass defines ``mask``."""
        if not callable(getattr(self, "mask", None)):
            raise AttributeError(f"{type(self).__name__} has no attribute 'action_masks', since it has no method mask")
        return self._compute_action_masks

    def _compute_action_masks(self) -> np.ndarray:
        dynamics = self.compiled_dynamics()
        dynamics.call_compiled(dynamics.write_mask)
        return dynamics.action_mask.copy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dynamics"}
