"""Format table values for the report and the terminal."""

import math
from numbers import Real
from typing import Any

from sb3_pg.compare.records import CONTROLLER, FAILED, UNFINISHED

_MISSING = "–"


def format_number(value: float, digits: int = 3) -> str:
    """Format ``value`` with at least ``digits`` significant digits, and an exponent only outside [1e-3, 1e12)."""
    if not math.isfinite(value):
        return _MISSING
    if value != 0 and not 1e-3 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def format_probability(value: float) -> str:
    """Format ``value`` with two decimals. Round half to even, so that complementary probabilities sum to 1."""
    return f"{round(round(100 * value, 6)) / 100:.2f}"


def format_count(value: Any) -> str:
    """Format ``value`` as an integer with thousands separators."""
    return f"{value:,.0f}" if isinstance(value, Real) and math.isfinite(value) else _MISSING


def format_interval(row: Any) -> str:
    """Format the confidence interval of the IQM in ``row``."""
    return f"[{format_number(row.iqm_low)}, {format_number(row.iqm_high)}]" if math.isfinite(row.iqm_low) else _MISSING


def format_summary_row(row: Any) -> dict[str, str]:
    """Format a row of the summary table, keyed by column."""
    scored_count = row.finished + row.failed
    run_counts = _MISSING if row.settings == CONTROLLER else f"{row.finished}/{scored_count + row.unfinished}"
    return {
        "algo": row.algo,
        "settings": row.settings,
        "runs": "skipped" if row.skipped else run_counts,
        "incomplete": format_incomplete_runs(row),
        "iqm": format_number(row.iqm),
        "interval": format_interval(row),
        "steps": format_count(row.steps),
        "seconds": format_number(row.seconds, 2),
        "reached": f"{row.reached}/{scored_count}" if scored_count and math.isfinite(row.target) else _MISSING,
        "steps_to_target": format_count(row.steps_to_target),
        "seconds_to_target": format_number(row.seconds_to_target, 2),
    }


def format_incomplete_runs(row: Any) -> str:
    """Format the counts of failed and unfinished runs in a summary row."""
    return ", ".join(f"{getattr(row, status)} {status}" for status in (FAILED, UNFINISHED) if getattr(row, status))
