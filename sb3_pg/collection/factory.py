"""Selection of the collector class for a rule class."""

from typing import Any

from sb3_pg.collection.collector import Collector
from sb3_pg.collection.episode_collector import EpisodeCollector
from sb3_pg.collection.online_collector import OnlineCollector
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.collection.rollout_collector import CompiledRolloutCollector, RolloutCollector
from sb3_pg.rules.base import BatchRule, EpisodeRule, ReplayRule, RolloutRule, Rule

_COLLECTOR_CLASSES: dict[type, Any] = {
    ReplayRule: ReplayCollector,
    Rule: OnlineCollector,
    EpisodeRule: EpisodeCollector,
    RolloutRule: CompiledRolloutCollector,
    BatchRule: RolloutCollector,
}


def create_collector(rule_class: type, policy: PolicyInterface, settings: Any, n_envs: int, rng: Any) -> Collector:
    """Create the collector that matches the base class of ``rule_class``."""
    for base_class, collector_class in _COLLECTOR_CLASSES.items():
        if issubclass(rule_class, base_class):
            return collector_class(rule_class, policy, settings, n_envs, rng)
    raise TypeError(f"rule_class must be a subclass of sb3_pg.rules.Rule, got {rule_class}")
