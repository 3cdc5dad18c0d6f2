"""The list of everything that is compiled ahead of time."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pg.distributions.action_scaling import unscale_actions
from sb3_pg.envs import CompiledEnv, from_toy_text
from sb3_pg.envs.compiler.dynamics import Dynamics
from sb3_pg.estimators.returns import compute_discounted_sums
from sb3_pg.features.encoding import all_finite
from sb3_pg.jit import BoolVector, ByteMatrix, Floats, Matrix, Record, Table, Vector, copy
from sb3_pg.jit.caching.fingerprint import is_stock_definition
from sb3_pg.jit.caching.sources import KERNEL_PACKAGES
from sb3_pg.jit.kernel_table import KernelSpec
from sb3_pg.jit.lowering import get_numba_type

WEIGHT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
#: The calls from Python of functions with an argument of any array type. The others' annotations give their signatures.
_GENERIC_CALLS: tuple[tuple[Any, ...], ...] = (
    *((all_finite, annotation) for annotation in (Vector, Matrix, ByteMatrix)),
    *((copy, annotation, annotation) for annotation in (Vector, Matrix)),
    *((compute_discounted_sums, annotation, BoolVector, float) for annotation in (Floats, Matrix)),
    (unscale_actions, Table, Table, bool, Table),
)


def list_tasks() -> list[Callable[[], None]]:
    """List picklable functions that together compile every stock kernel. They are independent of each other."""
    env_ids = [env_id for env_id in gym.registry if env_id.startswith("sb3_pg/")]
    return [
        _compile_functions,
        *(partial(_compile_env, env_id) for env_id in [*env_ids, "FrozenLake-v1"]),
        *(
            partial(_compile_class, cls, dtype)
            for cls in _list_record_classes()
            for dtype in WEIGHT_DTYPES[cls.supports_any_dtype :]
        ),
    ]


def _iterate_subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _import_core_modules() -> list[ModuleType]:
    packages = [importlib.import_module(f"sb3_pg.{name}") for name in KERNEL_PACKAGES]
    modules = (module for each in packages for module in pkgutil.walk_packages(each.__path__, f"{each.__name__}."))
    return [importlib.import_module(module.name) for module in modules]


def _list_record_classes() -> list[Any]:
    """List the concrete record classes that have kernels. An environment's classes are generated."""
    _import_core_modules()
    classes = sorted(filter(is_stock_definition, set(_iterate_subclasses(Record))), key=repr)
    return [cls for cls in classes if cls.kernel_names and not (issubclass(cls, Dynamics) or _is_abstract(cls))]


def _is_abstract(cls: type) -> bool:
    methods = [inspect.unwrap(member) for member in vars(cls).values() if inspect.isfunction(member)]
    return any("NotImplementedError" in method.__code__.co_names for method in methods)


def _compile_class(cls: Any, dtype: np.dtype) -> None:
    for name in cls.kernel_names:
        KernelSpec(cls, name, dtype).compile()


def _compile_env(env_id: str) -> None:
    env = gym.make(env_id).unwrapped
    env = env if env_id.startswith("sb3_pg/") else from_toy_text(env).unwrapped
    if isinstance(env, CompiledEnv):
        env.compiled_dynamics()


def _compile_functions() -> None:
    """Compile the functions for calls from Python, which a model makes if one of its networks runs on autograd."""
    values = (value for module in _import_core_modules() for value in vars(module).values())
    calls = list(_GENERIC_CALLS)
    for function in {value for value in values if "linked_dispatcher" in getattr(value, "__dict__", ())}:
        annotations = [each.annotation for each in inspect.signature(function.py_func).parameters.values()]
        if np.ndarray not in annotations:
            calls.append((function, *annotations))
    for function, *annotations in calls:
        for dtype in WEIGHT_DTYPES:
            function.compile(tuple(get_numba_type(annotation, dtype) for annotation in annotations))
