"""The CPU targets whose machine code this process may load."""

from functools import cache
from typing import NamedTuple

from numba.core.registry import cpu_target

#: The extensions of the level x86-64-v3 in the x86-64 psABI, which includes v2, under LLVM's names.
_X86_64_V3_FEATURES = {
    *("+cx16", "+sahf", "+popcnt", "+sse3", "+sse4.1", "+sse4.2", "+ssse3"),
    *("+avx", "+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe", "+xsave"),
}


class Target(NamedTuple):
    triple: str
    cpu_name: str
    #: LLVM's comma-separated list of the enabled and disabled instruction set extensions.
    features: str


def get_native_target() -> Target:
    """Return the target for which Numba compiles in this process."""
    return Target(*cpu_target.target_context.codegen().magic_tuple())


@cache
def get_portable_target(native_target: Target) -> Target:
    """Return the target of a wheel's kernels. Its instructions are a subset of those of ``native_target``."""
    has_v3 = native_target.triple.startswith("x86_64") and _X86_64_V3_FEATURES <= set(native_target.features.split(","))
    return Target(native_target.triple, "x86-64-v3" if has_v3 else "generic", "")
