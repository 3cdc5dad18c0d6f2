"""Size limits, which are checked before memory is allocated. docs/limits.md documents each one."""

import math

MAX_FEATURES = 100_000
MAX_TABLE_ROWS = 10_000_000
MAX_SOLVE_WEIGHTS = 5_000
MAX_EPISODE_STEPS = 100_000
#: The step at which an evaluation episode is truncated if its environment has no time limit.
EVAL_STEP_LIMIT = 10_000
MAX_ARRAY_BYTES = 4 * 2**30
MAX_REPLAY_BYTES = 64 * 2**30


def check_count(count: int, limit: int, description: str, advice: str) -> None:
    """Raise ``ValueError`` if ``count`` exceeds ``limit``. ``description`` is the plural noun for the counted items."""
    if count > limit:
        count_text = f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.0f}"
        raise ValueError(f"{count_text} {description} are more than the limit of {limit:,}. {advice}")


def check_bytes(byte_count: int, description: str, advice: str, limit: int = MAX_ARRAY_BYTES) -> None:
    """Raise ``ValueError`` if ``byte_count``, the size of the array ``description``, exceeds ``limit`` bytes."""
    if byte_count > limit:
        raise ValueError(
            f"{description} would take {byte_count / 2**30:,.1f} GiB, "
            f"more than the limit of {limit >> 30} GiB. {advice}"
        )


#: A bound of at least this magnitude is treated as infinite.
UNBOUNDED = 1e30
