"""Finds the names that a function references, such as ``self.motor.resistance`` or ``np.random.normal``.

It reads bytecode, because a function that is defined in a notebook has no source file.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, CodeType, ModuleType
from typing import Any

#: The value of a name that is not bound.
UNDEFINED = object()


@dataclass
class NameReference:
    """One use of a variable, with the chain of attributes that is accessed on it."""

    path: list[str]
    line_number: int
    is_global: bool
    #: Whether the last attribute is the target of an assignment.
    is_assignment: bool = False

    @property
    def dotted_name(self) -> str:
        return ".".join(self.path)


class ExternalVariable:
    """A global, closure variable or module attribute that a function reads, and its value at construction.

    :param namespace: The dictionary of a module, or the cell of a closure variable.
    :param depth: The index of the variable's name in ``reference.path``. It is above 0 for a module attribute.
    """

    def __init__(self, namespace: dict[str, Any] | CellType, reference: NameReference, depth: int = 0):
        self.namespace, self.reference, self.depth = namespace, reference, depth
        self.name = reference.path[depth]
        self.value = self.read_value()

    def read_value(self) -> Any:
        """Return the current value of the variable, or ``UNDEFINED``."""
        if isinstance(self.namespace, dict):
            return self.namespace.get(self.name, UNDEFINED)
        return UNDEFINED if self.namespace == CellType() else self.namespace.cell_contents


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield ``code`` and the code of every function, lambda and generator expression that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


@lru_cache(maxsize=1024)
def list_instructions(code: CodeType) -> tuple[tuple[dis.Instruction, int], ...]:
    """Return each instruction of ``code`` except ``EXTENDED_ARG``, with its line number."""
    instructions, line_number = [], code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line_number = instruction.line_number or line_number
        if instruction.opname != "EXTENDED_ARG":
            instructions.append((instruction, line_number))
    return tuple(instructions)


def find_names(code: CodeType) -> set[str]:
    """Return every global name and attribute name in ``code`` and its nested code."""
    return {name for nested_code in iterate_code_objects(code) for name in nested_code.co_names}


def find_references(code: CodeType) -> list[NameReference]:
    """Return every use of a variable in ``code`` and its nested code."""
    references: list[NameReference] = []
    for nested_code in iterate_code_objects(code):
        in_chain = False
        for instruction, line_number in list_instructions(nested_code):
            opname, operand = instruction.opname, instruction.argval
            if in_chain and opname in ("LOAD_ATTR", "STORE_ATTR"):
                references[-1].path.append(operand)
                references[-1].is_assignment = opname == "STORE_ATTR"
                in_chain = opname == "LOAD_ATTR"
            elif in_chain := opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in opname:
                name = operand[-1] if isinstance(operand, tuple) else operand  # A superinstruction has two operands.
                references.append(NameReference([name], line_number, opname == "LOAD_GLOBAL"))
    return references


def iterate_external_variables(function: Any) -> Iterator[ExternalVariable]:
    """Yield each non-local read of ``function``. ``config.GRAVITY`` yields the module, and then the attribute."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for reference in find_references(function.__code__):
        name, *attributes = reference.path
        if reference.is_global or name in cells:
            yield (
                variable := ExternalVariable(function.__globals__ if reference.is_global else cells[name], reference)
            )
            for depth, attribute in enumerate(attributes, 1):
                if not isinstance(variable.value, ModuleType):
                    break
                getattr(variable.value, attribute, None)  # NumPy imports some submodules on first access.
                yield (variable := ExternalVariable(vars(variable.value), reference, depth))
