"""Finds the rule that a user's algorithm class sets, and validates the options against it."""

from typing import Any

from sb3_pg.jit.user_code import is_package_code
from sb3_pg.rules.base import BaseRule
from sb3_pg.settings import ActorCriticSettings
from sb3_pg.settings.dpg import DPGSettings, uses_replay


def check_algorithm_class(algorithm_class: Any) -> None:
    """Raise a ``TypeError`` if the class has no rule, or lacks the base class that its rule needs."""
    if not hasattr(algorithm_class, "rule_class"):
        raise TypeError(f"{algorithm_class.__name__} needs a rule_class. docs/extending.md shows how to write one.")
    required_base = algorithm_class.rule_class.required_algorithm
    if required_base and required_base not in [base.__name__ for base in algorithm_class.__mro__]:
        raise TypeError(f"Expected a subclass of {required_base} for rule_class {algorithm_class.rule_class.__name__}")


def _find_rule_owner(algorithm_class: type) -> type:
    """Return the nearest class that sets ``rule_class`` or defines ``select_rule``."""
    return next(base for base in algorithm_class.__mro__ if {"rule_class", "select_rule"} & set(vars(base)))


def selects_rule(algorithm_class: type) -> bool:
    """Return whether ``select_rule`` applies. A subclass that only sets ``rule_class`` always uses that rule."""
    return "select_rule" in vars(_find_rule_owner(algorithm_class))


def get_custom_rule(algorithm_class: Any) -> type[BaseRule] | None:
    """Return ``rule_class`` if a user's class set it."""
    return None if is_package_code(_find_rule_owner(algorithm_class)) else algorithm_class.rule_class


def check_custom_rule_options(model: Any, settings: Any, explicit_names: list[str]) -> None:
    """Raise a ``ValueError`` if an argument selects a variant that the model's custom rule does not implement."""
    rule = get_custom_rule(type(model))
    if rule is None:
        return
    for name, implied_value in rule.implied_options.items():
        is_ignored = name in explicit_names and name not in rule.find_referenced_names()
        if is_ignored and getattr(settings, name) != implied_value:
            raise ValueError(
                f"Expected {name}={implied_value!r}, which rule_class {rule.__name__} implements, "
                f"got {getattr(settings, name)!r}. Subclass the rule of that variant, or omit {name}."
            )
    if isinstance(settings, ActorCriticSettings) and rule.uses_rollouts != bool(settings.n_steps):
        expected = "a positive integer" if rule.uses_rollouts else "None, since it updates at every step"
        raise ValueError(f"Expected n_steps of rule_class {rule.__name__} to be {expected}, got {settings.n_steps}")
    if isinstance(settings, DPGSettings):
        _check_replay_options(model, rule, settings)


def _check_replay_options(model: Any, rule: type[BaseRule], settings: DPGSettings) -> None:
    if uses_replay(settings) != rule.uses_replay:
        expected = "critic='q' and a buffer_size above 0" if rule.uses_replay else "buffer_size=0"
        raise ValueError(
            f"Expected {expected} for rule_class {rule.__name__}, "
            f"got critic={settings.critic!r} and buffer_size={settings.buffer_size}"
        )
    critic_count = 2 if rule.uses_network("twin") else 1
    if model.policy.n_critics < critic_count or model.policy_kwargs.get("n_critics", critic_count) != critic_count:
        raise ValueError(
            f"Expected n_critics={critic_count} for rule_class {rule.__name__}, got {model.policy.n_critics}"
        )
