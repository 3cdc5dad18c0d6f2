"""Compare algorithms over several seeds. Importing this package imports neither torch nor the Zoo."""

from sb3_pg.compare.api import compare
from sb3_pg.compare.records import Comparison, Variant

__all__ = ["Comparison", "Variant", "compare"]
