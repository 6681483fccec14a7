"""Instructions that numba has no name for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_NEVER_ZERO = ir.IntType(1)(True)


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
