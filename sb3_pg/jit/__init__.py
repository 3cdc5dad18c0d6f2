"""The compilation layer: decorators for functions, and records whose methods run as Python or as machine code."""

from sb3_pg.jit.arrays import (
    BoolMatrix,
    BoolVector,
    ByteMatrix,
    Float32Matrix,
    Float32Vector,
    Floats,
    IndexMatrix,
    Indices,
    Matrix,
    Table,
    Vector,
    aligned_zeros,
)
from sb3_pg.jit.blas import add_product
from sb3_pg.jit.compiler import function, mark_allocating, subroutine
from sb3_pg.jit.compiler_lock import compute_once
from sb3_pg.jit.records import Callback, Record, extract_substate, kernel
from sb3_pg.jit.views import copy, get_record_at, view_flat, view_matrix, view_slice

__all__ = [
    "BoolMatrix",
    "BoolVector",
    "ByteMatrix",
    "Callback",
    "Float32Matrix",
    "Float32Vector",
    "Floats",
    "IndexMatrix",
    "Indices",
    "Matrix",
    "Record",
    "Table",
    "Vector",
    "add_product",
    "aligned_zeros",
    "compute_once",
    "copy",
    "extract_substate",
    "function",
    "get_record_at",
    "kernel",
    "mark_allocating",
    "subroutine",
    "view_flat",
    "view_matrix",
    "view_slice",
]
