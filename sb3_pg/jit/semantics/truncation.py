"""Finds assignments in compiled user code that truncate a float by storing it in an integer array."""

from collections.abc import Iterator
from typing import Any

from numba.core import ir, types

from sb3_pg.jit.user_code import is_package_code


def find_truncating_stores(dispatcher: Any) -> Iterator[tuple[Any, int]]:
    """Yield the function and line number of each such assignment in ``dispatcher`` and its callees."""
    if is_package_code(dispatcher.py_func):
        return
    for compile_result in dispatcher.overloads.values():
        if not hasattr(compile_result.type_annotation, "typemap"):  # It was loaded from the disk cache.
            continue
        typemap = compile_result.type_annotation.typemap
        for block in compile_result.type_annotation.blocks.values():
            for store in block.find_insts((ir.SetItem, ir.StaticSetItem)):
                array_type, value_type = typemap[store.target.name], typemap[store.value.name]
                is_float = isinstance(getattr(value_type, "dtype", value_type), types.Float)
                if is_float and isinstance(getattr(array_type, "dtype", None), types.Integer):
                    yield dispatcher.py_func, store.loc.line
        callees = {each.dispatcher for each in typemap.values() if isinstance(each, types.Dispatcher)}
        for callee in callees - {dispatcher}:
            yield from find_truncating_stores(callee)
