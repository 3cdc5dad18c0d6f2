"""The base classes of rules, which differ in when they update and in the data that they receive.

A rule is a record: its fields are its state, and are saved under their names. Its method ``learn(self, config, ...)``
applies one update. ``config`` contains the current value of each hyperparameter.
"""

import inspect
from copy import copy
from typing import Any, ClassVar

import numpy as np

from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.batch_functions import BatchValue
from sb3_pg.estimators.transition import Transition
from sb3_pg.jit import Record, kernel
from sb3_pg.jit.bytecode import find_names
from sb3_pg.jit.user_code import is_package_code
from sb3_pg.optimizers.learner import Learner
from sb3_pg.rules.fields import FieldSpec, RuleBuildContext, learner
from sb3_pg.settings import ActorCriticSettings, Settings
from sb3_pg.settings.dpg import DPGSettings
from sb3_pg.settings.npg import NPGSettings
from sb3_pg.settings.reinforce import ReinforceSettings
from sb3_pg.settings.values import HyperparameterValues, get_values_class

#: The types of state. An unannotated class attribute of one would be shared between models, and would not be saved.
_STATE_TYPES = (FieldSpec, float, int, np.ndarray, list, dict, set)
_CLASS_OPTION_NAMES = ("compiles", "implied_options", "uses_replay", "uses_rollouts")
#: The unambiguously named fields of a transition that are computed only for a rule with a critic.
_CRITIC_FIELD_NAMES = {"next_value", "value_gradient", "next_value_gradient"}


class BaseRule(Record):
    """The base class of all rules. Scalar fields are declared with initial values, and others with a ``FieldSpec``."""

    settings_class: ClassVar[type] = Settings
    #: Whether to compile ``learn``. Set it to False to run the rule as Python, for debugging.
    compiles: ClassVar[bool] = True
    #: The option values that select this rule. For a subclass they are the defaults, and other values raise.
    implied_options: ClassVar[dict[str, Any]] = {}
    #: The name of the algorithm class that provides the policy or the buffer that the rule needs, if there is one.
    required_algorithm: ClassVar[str] = ""
    uses_replay: ClassVar[bool] = False
    uses_rollouts: ClassVar[bool] = False
    hyperparameter_values: HyperparameterValues
    actor: Learner = learner("actor")

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = {
            **inspect.get_annotations(cls),
            "hyperparameter_values": get_values_class(cls.settings_class),
        }
        super().__init_subclass__()
        for name, value in vars(cls).items():
            if isinstance(value, _STATE_TYPES) and not (name in _CLASS_OPTION_NAMES or hasattr(Record, name)):
                raise TypeError(
                    f"{cls.__name__}.{name} needs an annotation: float, int, Floats, Table, Learner or Trace. "
                    "A constant belongs in the module, or in the settings."
                )
        if "learn" in vars(cls) and len(inspect.signature(vars(cls)["learn"]).parameters) != 3:
            raise TypeError(
                f"{cls.__name__}.learn takes three arguments, as in learn(self, config, transition), "
                f"but has {len(inspect.signature(vars(cls)['learn']).parameters)}"
            )
        learn = vars(cls).get("learn")
        if learn and not is_package_code(cls) and "learn" not in find_names(learn.__code__):
            cls.implied_options = {}  # The stock update is replaced entirely.
        cls.persistent_fields = tuple(
            name
            for name in cls.fields
            if name != "hyperparameter_values" and getattr(cls.declared_values.get(name), "is_persistent", True)
        )

    def __init__(self, context: RuleBuildContext):
        if not self.uses_network("critic") and any(field.annotation is BatchValue for field in self.fields.values()):
            raise TypeError(
                f'{type(self).__name__} uses batch_value(), so it needs the field critic: Learner = learner("critic")'
            )
        values = {}
        for name, declaration in self.declared_values.items():
            value = declaration.build(context, name) if isinstance(declaration, FieldSpec) else copy(declaration)
            values[name] = context.built_fields[name] = value
        super().__init__(context.config.dtype, hyperparameter_values=context.config, **values)
        self.is_native &= self.compiles

    @classmethod
    def find_referenced_names(cls) -> set[str]:
        """Return the names that occur in the user's methods and their helpers, other than the rule's own members."""
        names = {name for function in cls.get_user_functions() for name in find_names(function.__code__)}
        return {name for name in names if not hasattr(cls, name)}

    @classmethod
    def uses_network(cls, network: str) -> bool:
        """Return whether a field of the rule is the learner of the policy's network ``network``."""
        return any(getattr(declaration, "network", None) == network for declaration in cls.declared_values.values())

    def get_learners(self) -> dict[str, Learner]:
        """Return the rule's learners by field name."""
        return {name: value for name in self.persistent_fields if isinstance(value := getattr(self, name), Learner)}

    def figures(self) -> dict[str, Any]:
        """Return additional metrics to log under ``train/``."""
        return {}


class Rule(BaseRule):
    """A rule that updates at every step, from the latest transition of each environment."""

    def __init__(self, context: RuleBuildContext):
        critic_field_names = sorted(self.find_referenced_names() & _CRITIC_FIELD_NAMES)
        if critic_field_names and "critic" not in self.fields:
            raise TypeError(
                f"{type(self).__name__} reads transition.{critic_field_names[0]}, "
                'so it needs the field critic: Learner = learner("critic")'
            )
        super().__init__(context)

    def learn(self, config: Any, transition: Transition) -> None:
        raise NotImplementedError("A rule needs a method learn(self, config, transition)")

    @kernel
    def run_update(self, transition: Transition) -> None:
        self.learn(self.hyperparameter_values, transition)

    @kernel
    def reward_offset(self) -> float:
        """Return the value that the rule subtracts from each reward, which the return scale must account for."""
        return 0.0


class ReplayRule(Rule):
    """A rule that updates from minibatches of transitions sampled from a replay buffer."""

    settings_class: ClassVar[type] = DPGSettings
    required_algorithm = "DPG"
    uses_replay = True


class CompiledBatchRule(BaseRule):
    """The base class of the compiled rules that update from a ``Batch``."""

    def learn(self, config: Any, batch: Batch) -> None:
        """Apply one update from ``batch``. ``config`` contains the current value of each hyperparameter."""
        raise NotImplementedError("A rule needs a method learn(self, config, batch)")

    @kernel
    def run_update(self, batch: Batch) -> None:
        self.learn(self.hyperparameter_values, batch)


class EpisodeRule(CompiledBatchRule):
    """A rule that updates from batches of ``n_episodes`` complete episodes."""

    settings_class: ClassVar[type] = ReinforceSettings


class RolloutRule(CompiledBatchRule):
    """A compiled rule that updates from ``n_steps`` steps of each environment."""

    settings_class: ClassVar[type] = ActorCriticSettings
    uses_rollouts = True


class BatchRule(BaseRule):
    """A rule that updates from ``n_steps`` steps of each environment. It is never compiled, so it can use SciPy."""

    settings_class: ClassVar[type] = NPGSettings

    def __init__(self, context: RuleBuildContext):
        super().__init__(context)
        self.runtime, self.settings = context.runtime, context.settings
        #: The metrics of the latest update.
        self.metrics: dict[str, Any] = {}

    def learn(self, config: Any, batch: Batch) -> None:
        """Apply one update from ``batch``. ``config`` contains the current value of each hyperparameter."""
        raise NotImplementedError("A rule needs a method learn(self, config, batch)")

    def run_update(self, batch: Batch) -> None:
        self.learn(self.hyperparameter_values, batch)

    def figures(self) -> dict[str, Any]:
        return dict(self.metrics)
