"""Parses the entries of ``policy_kwargs`` that default hyperparameters depend on."""

from collections.abc import Callable
from typing import Any

from sb3_pg import checks


def parse_net_arch(net_arch: Any) -> tuple[list[int] | None, list[int] | None]:
    """Return the actor's and the critic's hidden widths from any SB3 form of ``net_arch``, or None if unspecified."""
    if isinstance(net_arch, (list, tuple)) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]
    if isinstance(net_arch, dict):
        checks.reject_unknown_names(net_arch, ["pi", "vf", "qf"], "net_arch", {})
        return _parse_widths(net_arch.get("pi")), _parse_widths(net_arch.get("vf", net_arch.get("qf")))
    return _parse_widths(net_arch), _parse_widths(net_arch)


def _parse_widths(widths: Any) -> list[int] | None:
    if widths is not None and not isinstance(widths, (list, tuple)):
        raise ValueError(f"net_arch must be a list of widths, or dict(pi=[...], vf=[...]), not {widths!r}")
    return None if widths is None else [checks.whole(1)("A width in net_arch", width) for width in widths]


FeatureSpec = str | dict[str, Any] | Callable[[Any], Any]


def get_feature_kind(spec: FeatureSpec | None) -> Any:
    """Return the ``kind`` of a dict ``spec``, or ``spec`` itself if it is a string, a function or None."""
    return spec.get("kind") if isinstance(spec, dict) else spec


#: The most actor features that a least-squares critic shares by default. Its cost is cubic in their number.
MAX_SHARED_LSTSQ_FEATURES = 1000
