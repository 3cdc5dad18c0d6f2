"""Wraps the methods of a ``CompiledEnv`` in three kernels, which its ``step`` and the compiled loop both call."""

from collections.abc import Callable
from copy import deepcopy
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.compiler import diagnostics
from sb3_pg.envs.compiler.proxy import CompiledObjectProxy
from sb3_pg.jit import BoolVector, Floats, Record, copy, kernel, mark_allocating, user_code
from sb3_pg.jit.arrays import ArraySpec, flatten_values
from sb3_pg.jit.caching.kernel_cache import defer_cache_writes
from sb3_pg.jit.compiler_lock import compute_once

_METHOD_NAMES = ("start", "transition", "observe", "mask")
_SUPPORTED_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_INTEGER_STATE_MESSAGE = "start returned integers, so transition must too. For a float state, write 0.0, not 0"


class Dynamics(Record):
    """The compiled interface of one environment. The kernels read ``action`` and write the other fields."""

    supports_any_dtype = rounds_exactly = True
    rng: np.random.Generator
    action: Floats
    observation: Floats
    action_mask: BoolVector
    reward: float
    terminated: bool
    #: Subclasses declare these two with the shapes and dtypes of the environment's state and observation.
    state_buffer: Any
    observation_buffer: Any
    #: The ``CompiledObjectProxy`` of the environment, or None if its methods run in the interpreter.
    proxy: Any = None

    @kernel
    @mark_allocating
    def start_episode(self) -> None:
        """Sample an initial state, and write ``observation``."""
        raise NotImplementedError

    @kernel
    @mark_allocating
    def take_step(self) -> None:
        """Apply ``action`` to the state, and write ``observation``, ``reward`` and ``terminated``."""
        raise NotImplementedError

    @kernel
    @mark_allocating
    def write_mask(self) -> None:
        """Write ``action_mask`` for the current state. By default every action stays valid."""

    def sync_values(self, env: Any) -> bool:
        """Copy the parameters, random generator and state of ``env``. Return False if it must be recompiled."""
        if self.proxy is None:
            if _can_compile(env):
                return False
        elif not (env.compiles and self.proxy.sync_values(env)):
            return False
        if has_mask(env) != isinstance(self, _MaskedUserDynamics):
            return False
        if env.np_random is not self.rng:
            self.rng = env.np_random
        return env.state is None or self._load_state(np.asarray(env.state))

    def _load_state(self, state: np.ndarray) -> bool:
        if state.shape != self.state_buffer.shape:
            raise ValueError(
                f"state must have the shape that start returns, {self.state_buffer.shape}, got {state.shape}"
            )
        if self.state_buffer.dtype.kind != "f" and (state % 1).any():
            raise ValueError(f"state must be integral, got {state}. For a float state, return 0.0 from start, not 0")
        self.state_buffer[...] = state
        return True

    def copy_state(self) -> Any:
        return self.state_buffer.copy() if self.state_buffer.ndim else self.state_buffer.item()

    def set_action(self, action: Any, space: spaces.Space) -> None:
        """Copy ``action`` to the record. Raise ``ValueError`` for a wrong size or an invalid discrete value."""
        values = np.asarray(action).ravel()
        is_valid = len(values) == len(self.action)
        if is_valid and isinstance(space, spaces.Discrete):
            is_valid = values.item() - int(space.start) in range(space.n)
        elif is_valid and not isinstance(space, spaces.Box):
            indices = values - np.ravel(getattr(space, "start", 0))
            is_valid = ((indices >= 0) & (indices < np.ravel(getattr(space, "nvec", 2))) & (indices % 1 == 0)).all()
        if not is_valid:
            raise ValueError(f"action must be in {space}, got {action}")
        self.action[:] = values

    def call_compiled(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call ``function``, which steps this environment, and add debugging advice to a compiled ``IndexError``."""
        try:
            function(*arguments)
        except IndexError as error:
            if not self.is_native:
                raise
            name = type(self).__name__
            raise IndexError(f"{error}, in compiled code. To see the line, set compiles = False on {name}.") from None


class _UserDynamics(Dynamics):
    """Calls the user's methods. With ``compiles = False``, ``user_env`` is the environment instead of its proxy."""

    user_env: Any
    #: A copy of the state for ``observe`` and ``mask``, which may modify their argument.
    state_copy: Any
    #: 1-d views of the buffers.
    flat_state_buffer: Any
    flat_state_copy: Any
    flat_observation_buffer: Any
    flat_action_buffer: Any
    #: The action, with the shape and dtype that ``transition`` receives.
    action_buffer: Any
    has_integer_state: bool
    has_integer_observation: bool

    def store_state(self, state: Any) -> None:
        values = flatten_values(state)
        if len(values) != len(self.flat_state_copy):
            raise ValueError("Every state must have the same size as the first state that start returned")
        for k in range(len(values)):  # values may be a view of state_buffer, so write to the copy first.
            self.flat_state_copy[k] = values[k]
            if self.has_integer_state and self.flat_state_copy[k] != values[k]:
                raise ValueError(_INTEGER_STATE_MESSAGE)
        copy(self.flat_state_copy, self.flat_state_buffer)

    def write_observation(self) -> None:
        values = flatten_values(self.user_env.observe(self.state_copy[()], self.rng))
        if len(values) != len(self.observation):
            raise ValueError("The observation must have the same size as observation_space")
        for k in range(len(values)):
            self.flat_observation_buffer[k] = values[k]
            if self.has_integer_observation and self.flat_observation_buffer[k] != values[k]:
                raise ValueError("The observation must be integral and representable in the dtype of observation_space")
            self.observation[k] = self.flat_observation_buffer[k]

    @kernel
    def start_episode(self) -> None:
        self.action[:] = 0.0  # render may show the last action, and a new episode has none.
        self.store_state(self.user_env.start(self.rng))
        self.write_observation()

    @kernel
    def take_step(self) -> None:
        copy(self.action, self.flat_action_buffer)
        state, reward, terminated = self.user_env.transition(self.state_buffer[()], self.action_buffer[()], self.rng)
        self.reward, self.terminated = self.extract_scalar(reward), self.extract_scalar(terminated) != 0
        self.store_state(state)
        self.write_observation()

    def extract_scalar(self, value: Any) -> float:
        values = flatten_values(value)
        if len(values) != 1:
            raise ValueError("transition must return the next state, a scalar reward and a scalar termination flag")
        return 1.0 * values[0]


class _MaskedUserDynamics(_UserDynamics):
    @kernel
    def write_mask(self) -> None:
        copy(self.flat_state_buffer, self.flat_state_copy)
        values = flatten_values(self.user_env.mask(self.state_copy[()]))
        if len(values) != len(self.action_mask):
            raise ValueError("mask must return one entry for each discrete action of action_space")
        for k in range(len(values)):
            self.action_mask[k] = values[k]


def has_mask(env: Any) -> bool:
    return callable(getattr(env, "mask", None))


def _can_compile(env: Any) -> bool:
    """Return whether ``env.compiles`` is set and no method is overridden on the instance."""
    return env.compiles and not any(callable(vars(env).get(name)) for name in _METHOD_NAMES)


@compute_once
def _create_dynamics_class(
    name: str, base: type, proxy_class: Any, layout: tuple[Any, ...], functions: tuple[Any, ...]
) -> Any:
    """Create a subclass of ``base`` with an array field and its 1-d view for each (name, dtype, ndim) in ``layout``."""
    annotations: dict[str, Any] = {"user_env": proxy_class}
    for field, dtype, ndim in layout:
        annotations[field] = Annotated[np.ndarray, ArraySpec(dtype, ndim)]
        annotations[f"flat_{field}"] = Annotated[np.ndarray, ArraySpec(dtype, 1)]
    user_functions = [function for function in functions if not user_code.is_package_code(function)]
    layout_name = "_".join(f"{dtype}{ndim}" for _, dtype, ndim in layout)
    members = {
        "__annotations__": annotations,
        "__module__": "<user code>" if user_functions else __name__,
        "__qualname__": f"{base.__name__}_{proxy_class.__name__}_{layout_name}",
        "get_user_functions": classmethod(lambda cls: user_functions),
    }
    return type(name, (base,), members)


def _check_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, _SUPPORTED_SPACES) or space.dtype == np.float16:
            expected = "a Box (but not of float16), Discrete, MultiDiscrete or MultiBinary"
            raise TypeError(f"{type(env).__name__}.{name} must be {expected}, got {space}")


def _check_methods(env: Any) -> None:
    for name in ("start", "transition", "observe"):
        method = getattr(env, name)
        if not callable(method):
            raise TypeError(f"{type(env).__name__}.{name} must be a method, got {method!r}. Rename that attribute")
        if name != "observe" and getattr(method, "__qualname__", "") == f"CompiledEnv.{name}":
            raise TypeError(f"{type(env).__name__} must implement the method {name}")


def _compile_dynamics(env: Any, dynamics: Any) -> None:
    diagnostics.check_before_compilation(env, dynamics.proxy)
    try:
        dynamics.link()
    except Exception as error:  # For some code, Numba raises exceptions other than its own classes.
        action = np.array(deepcopy(env.action_space).sample(), dynamics.action_buffer.dtype)[()]
        raise diagnostics.diagnose_compilation_error(env, dynamics.proxy, action, error) from None
    diagnostics.check_after_compilation(env, dynamics.proxy)


def _get_mask_size(space: Any) -> int:
    if isinstance(space, spaces.Box):
        return 0
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    return int(np.sum(space.n if isinstance(space, spaces.Discrete) else space.nvec))


def create_dynamics(env: Any, previous: Dynamics | None) -> Dynamics:
    """Create the ``Dynamics`` of ``env``. Its methods are compiled unless identical code was compiled before.

    :param previous: The instance that the result replaces, if there is one.
    """
    _check_spaces(env)
    _check_methods(env)
    initial_state = np.asarray(env.start(np.random.default_rng(0)))
    if initial_state.dtype.kind not in "biuf":
        raise TypeError(
            f"{type(env).__name__}.start must return a number or an array of numbers, got {initial_state!r}"
        )
    state_dtype = {"f": np.float64, "b": np.bool_}.get(initial_state.dtype.kind, np.int64)
    arrays: dict[str, np.ndarray] = {
        "state_buffer": np.zeros(initial_state.shape, state_dtype),
        "state_copy": np.zeros(initial_state.shape, state_dtype),
        "observation_buffer": np.zeros(env.observation_space.shape, env.observation_space.dtype),
        "action_buffer": np.zeros(
            env.action_space.shape, np.float64 if isinstance(env.action_space, spaces.Box) else np.int64
        ),
    }
    proxy = (
        CompiledObjectProxy(env, set(_METHOD_NAMES), previous.proxy if previous else None)
        if _can_compile(env)
        else None
    )
    proxy_class: Any = Record if proxy is None else type(proxy.record)
    cls = _create_dynamics_class(
        type(env).__name__,
        _MaskedUserDynamics if has_mask(env) else _UserDynamics,
        proxy_class,
        tuple((name, array.dtype, array.ndim) for name, array in arrays.items()),
        () if proxy is None else tuple(proxy.functions),
    )
    dynamics = cls(
        np.float64,
        rng=env.np_random,
        user_env=env if proxy is None else proxy.record,
        **arrays,
        **{f"flat_{name}": array.reshape(-1) for name, array in arrays.items()},
        action=np.zeros(arrays["action_buffer"].size),
        observation=np.zeros(arrays["observation_buffer"].size),
        action_mask=np.ones(_get_mask_size(env.action_space), bool),
        has_integer_state=initial_state.dtype.kind != "f",
        has_integer_observation=arrays["observation_buffer"].dtype.kind != "f",
    )
    dynamics.proxy = proxy
    if dynamics.is_native:
        with defer_cache_writes():  # A process that loads a kernel cannot repeat the checks of its types.
            _compile_dynamics(env, dynamics)
    if np.shape(env.state) == initial_state.shape and env.state is not None:
        dynamics.state_buffer[...] = env.state
    return dynamics
