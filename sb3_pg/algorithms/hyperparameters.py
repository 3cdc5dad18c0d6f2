"""Resolves a model's options, and applies the values that are later assigned to its attributes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

from stable_baselines3.common.type_aliases import Schedule

from sb3_pg.algorithms import custom_rules, policy_setup
from sb3_pg.algorithms.arguments import has_changed, warn_about_unused_options
from sb3_pg.policies import LinearPolicy
from sb3_pg.policies.observations import ObservationCodec
from sb3_pg.settings import rate
from sb3_pg.settings.resolver import HyperparameterResolver


def create_resolver(model: Any, arguments: dict[str, Any]) -> HyperparameterResolver:
    """Create the resolver of ``arguments``, a value or ``"auto"`` for each option, for this model."""
    return HyperparameterResolver(
        model.rule_class.settings_class,
        arguments,
        model.n_envs,
        model.policy.observations if "policy" in vars(model) else ObservationCodec(model.observation_space),
        model.action_space,
        custom_rule=custom_rules.get_custom_rule(type(model)),
        has_linear_policy=issubclass(model.policy_class, LinearPolicy),
        policy_kwargs=model.policy_kwargs,
        build_policy=partial(policy_setup.get_or_build_policy, model),
    )


def _copy_linked_values(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Give each linked option in ``values`` the value of its source. A source precedes the options linked to it."""
    for name in model.get_options():
        if name in model._linked_options:
            values[name] = values[model._linked_options[name]]
    return values


def _resolve_attributes(model: Any, unlinked_names: list[str]) -> tuple[Any, list[str]]:
    """Resolve the model's option attributes. Return the settings, and the names of those that were not ``"auto"``."""
    links = {name: source for name, source in model._linked_options.items() if name not in unlinked_names}
    model._linked_options = links
    values = {name: getattr(model, name) for name in model.get_options()}
    resolver = create_resolver(model, _copy_linked_values(model, values))
    settings = resolver.create_settings()
    policy_setup.get_or_build_policy(model, resolver)
    links.update(resolver.linked_options)
    return settings, list(resolver.explicit_values)


class HyperparameterTracker:
    """The resolved settings of one model.

    The methods take the model as an argument. A reference to it would be a cycle, and would delay freeing its memory.
    """

    #: The validated options. A schedule that the user assigned to ``model.lr_schedule`` replaces ``learning_rate``.
    settings: Any
    _custom_schedule: Schedule | None
    #: The option attributes and ``lr_schedule``, as they were when ``settings`` was created.
    _snapshot: dict[str, Any]

    def resolve_options(self, model: Any, overridden_names: list[str] | None) -> None:
        """Resolve every option, and build the policy.

        :param overridden_names: The arguments that were passed to ``load``, or None for a new model.
        """
        settings, explicit_names = _resolve_attributes(model, overridden_names or [])
        if overridden_names is not None:
            explicit_names = [name for name in explicit_names if name in overridden_names]
        options = model.get_options()
        if overridden_names is None or any(options[name].on_change == "raise" for name in explicit_names):
            custom_rules.check_custom_rule_options(model, settings, explicit_names)
        self._store_settings(model, model.adapt_settings(settings), None)
        self._warn_about_unused_options(model, explicit_names)

    def refresh_settings(self, model: Any) -> Any:
        """Adapt the settings to the model's current policy and environments, and return them."""
        settings = replace(self.settings, **{name: self._snapshot[name] for name in model.get_options()})
        self._store_settings(model, model.adapt_settings(settings), self._custom_schedule)
        return self.settings

    def has_assignments(self, model: Any) -> bool:
        """Return whether an option attribute was assigned since the settings were created."""
        return not all(map(is_, map(vars(model).get, self._snapshot), self._snapshot.values(), strict=True))

    def apply_assignments(self, model: Any, update_collector: Callable[[bool], None]) -> None:
        """Validate and apply the assigned attributes. If one is invalid, restore all of them and raise.

        :param update_collector: Called with whether the change alters the structure of the learning state.
        """
        attributes, previous_fields, previous_links = vars(model), dict(vars(self)), model._linked_options
        names = [name for name, value in self._snapshot.items() if has_changed(attributes[name], value)]
        try:
            update_collector(self._apply_changes(model, names))
        except Exception:  # A user's schedule may raise any exception.
            vars(self).update(previous_fields)
            attributes.update(self._snapshot, _linked_options=previous_links)
            raise
        self._warn_about_unused_options(model, names)

    def _apply_changes(self, model: Any, changed_names: list[str]) -> bool:
        """Store the new settings. Return whether the collector must be rebuilt."""
        options, previous_settings = model.get_options(), self.settings
        names = [name for name in changed_names if name in options]
        for name in names:
            if options[name].on_change == "raise":
                raise ValueError(
                    f"{name} cannot change after construction: expected {self._snapshot[name]!r}, got "
                    f"{getattr(model, name)!r}. Pass it to the constructor."
                )
        if not callable(model.lr_schedule):
            raise ValueError(
                f"Expected lr_schedule to be callable, got {model.lr_schedule!r}. Assign a constant to "
                "learning_rate instead."
            )
        keeps_custom_schedule = self._custom_schedule is not None and "learning_rate" not in changed_names
        is_custom_schedule = "lr_schedule" in changed_names or keeps_custom_schedule
        custom_schedule = rate("lr_schedule", model.lr_schedule) if is_custom_schedule else None
        settings = model.adapt_settings(_resolve_attributes(model, names)[0])
        self._store_settings(model, settings, custom_schedule)

        def changes_structure(name: str) -> bool:
            # A number that becomes or stops being 0 may disable or enable state, such as the traces.
            old_value, new_value = getattr(previous_settings, name), getattr(settings, name)
            return options[name].on_change == "rebuild" or (
                isinstance(new_value, float) and bool(old_value) != bool(new_value)
            )

        return any(map(changes_structure, names))

    def _store_settings(self, model: Any, settings: Any, custom_schedule: Schedule | None) -> None:
        vars(model).update(vars(settings))
        if custom_schedule is None:
            model._setup_lr_schedule()
        else:
            rates = _copy_linked_values(model, {**vars(settings), "learning_rate": custom_schedule})
            settings = replace(settings, **rates)
        self.settings, self._custom_schedule = settings, custom_schedule
        self._snapshot = {name: getattr(model, name) for name in (*model.get_options(), "lr_schedule")}

    def _warn_about_unused_options(self, model: Any, names: list[str]) -> None:
        used_names = {"lr_schedule", *model.rule_class.find_referenced_names()}
        unused_candidates = [name for name in names if name not in used_names]
        warn_about_unused_options(unused_candidates, self.settings, type(model).__name__)
