"""What compiled modules are written with. They allocate nothing and raise nothing.

A module's `__all__` names its entries: plain functions whose annotations are the pointers below or `int`, and which
return an `int`. What they call is `@inlined`.

Nothing checks an index, so each loop must stay within its buffers whatever the data holds.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Bytes: Any = types.CPointer(types.uint8)
Shorts: Any = types.CPointer(types.int16)
Ints: Any = types.CPointer(types.int32)
Longs: Any = types.CPointer(types.int64)
Floats: Any = types.CPointer(types.float32)
Tables: Any = types.CPointer(Longs)

OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)

_NEVER_ZERO = ir.IntType(1)(True)


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, kind: Any) -> Any:
    """Room for a constant number of values. LLVM knows that no other pointer overlaps it, so loops on it vectorise."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), size=count.literal_value)
        room.align = 64
        return room

    return types.CPointer(kind.dtype)(count, kind), generate


@intrinsic
def offset(_: Any, pointer: Any, count: Any) -> Any:
    """The pointer, that many values further on."""
    return pointer(pointer, types.int64), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def view(_: Any, pointer: Any, kind: Any) -> Any:
    """The same memory, as values of another type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.dtype)(pointer, kind), generate


@intrinsic
def big_endian(_: Any, data: Any, at: Any) -> Any:
    """The eight bytes from there on, as one number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.bitcast(builder.gep(values[0], values[1:]), ir.IntType(64).as_pointer())
        return builder.bswap(builder.load(first, align=1))

    return types.uint64(Bytes, types.int64), generate


@intrinsic
def store_big_endian(_: Any, data: Any, at: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = builder.bitcast(builder.gep(values[0], [values[1]]), ir.IntType(64).as_pointer())
        builder.store(builder.bswap(values[2]), first, align=1)

    return types.none(Bytes, types.int64, types.int64), generate


@intrinsic
def rarely(_: Any, condition: Any) -> Any:
    """The condition. LLVM moves what depends on it out of the way."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        truth = values[0].type
        expect = builder.module.declare_intrinsic("llvm.expect", [truth], ir.FunctionType(truth, [truth, truth]))
        return builder.call(expect, [values[0], truth(0)])

    return types.boolean(types.boolean), generate


@intrinsic
def copy_through(_: Any, target: Any, source: Any, byte: Any, limit: Any) -> Any:
    """Copies up to and including the first such byte, and returns the count. With none in the limit, returns 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, long = values[0].type, ir.IntType(64)
        memccpy = ir.FunctionType(pointer, [value.type for value in values])
        end = builder.call(cgutils.get_or_insert_function(builder.module, memccpy, "memccpy"), values)
        count = builder.sub(builder.ptrtoint(end, long), builder.ptrtoint(values[0], long))
        return builder.select(cgutils.is_null(builder, end), long(0), count)

    return types.int64(Bytes, Bytes, types.int32, types.int64), generate


@intrinsic
def leading_zeros(_: Any, value: Any) -> Any:
    """Of 64 bits, which must not all be zero."""
    return types.int64(value), lambda context, builder, signature, values: builder.ctlz(values[0], _NEVER_ZERO)


@intrinsic
def trailing_zeros(_: Any, value: Any) -> Any:
    """Of 64 bits, which must not all be zero."""
    return types.int64(value), lambda context, builder, signature, values: builder.cttz(values[0], _NEVER_ZERO)


@intrinsic
def select(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, with no branch for the processor to mispredict."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = builder.select(*values)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return otherwise(types.boolean, otherwise, otherwise), generate
