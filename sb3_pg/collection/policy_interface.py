"""The policy interface that collectors use. ``sb3_pg.policies`` implements it with torch modules."""

from typing import Any, Protocol


class PolicyInterface(Protocol):
    """The members of ``sb3_pg.policies.Policy`` that the compiled core reads."""

    #: The codecs of the observation space and the action space.
    observations: Any
    actions: Any
    #: Whether the critic is an action-value function Q(s, a).
    critic_reads_action: bool

    def runtime(self) -> Any:
        """Return the approximators, encodings and statistics of the policy's current modules."""

    def input_bytes(self) -> int:
        """Return the size in bytes of one encoded observation."""
