"""A value of `LANES` 32-bit integers. Its operators work on all of them at once, in the processor's vector unit."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
Lanes = Any

_VECTOR = ir.VectorType(ir.IntType(32), LANES)


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """A plain integer stands for itself in every lane."""
    if kind == _lanes:
        return value
    first = builder.insert_element(_VECTOR(None), context.cast(builder, value, kind, types.int32), _VECTOR.element(0))
    return builder.shuffle_vector(first, first, _VECTOR(None))


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = (_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        return getattr(builder, instruction)(*vectors)

    lower_builtin(operation, _LanesType, types.Any)(generate)
    type_callable(operation)(lambda _: lambda left, right: _lanes if left == _lanes else None)


for _pair in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.lshift: "shl",
    operator.rshift: "ashr",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.xor: "xor",
}.items():
    _define(*_pair)


def _as_vector(builder: Any, pointer: Any, element: Any, count: int = LANES) -> Any:
    return builder.bitcast(pointer, ir.VectorType(element, count).as_pointer())


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    """The values from there on, of any narrower integer type too."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = builder.load(_as_vector(builder, values[0], context.get_data_type(pointer.dtype)), align=1)
        return (
            vector
            if vector.type == _VECTOR
            else (builder.sext if pointer.dtype.signed else builder.zext)(vector, _VECTOR)
        )

    return _lanes(pointer), generate


@intrinsic
def store(_: Any, pointer: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = _as_vector(builder, values[0], context.get_data_type(pointer.dtype))
        builder.store(
            builder.trunc(values[1], ir.VectorType(context.get_data_type(pointer.dtype), LANES)), target, align=1
        )

    return types.none(pointer, _lanes), generate


@intrinsic(prefer_literal=True)
def load_apart(_: Any, pointer: Any, count: Any) -> Any:
    """A tuple of so many values, whose lanes lie in turns. Bytes are taken as unsigned."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = count.literal_value
        whole = builder.load(
            _as_vector(builder, values[0], context.get_data_type(pointer.dtype), parts * LANES), align=1
        )
        each = [_shuffled(builder, (whole, whole), range(part, parts * LANES, parts)) for part in range(parts)]
        return context.make_tuple(builder, signature.return_type, [builder.zext(one, _VECTOR) for one in each])

    return types.UniTuple(_lanes, count.literal_value)(pointer, count), generate


@intrinsic
def store_pixels(_: Any, pointer: Any, several: Any) -> Any:
    """Writes the first lane of each value of a tuple, then the second of each, and so on, as bytes within 0 to 255."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        parts = []
        for vector in cgutils.unpack_tuple(builder, values[1]):
            for comparison, limit in (("<", _VECTOR([0] * LANES)), (">", _VECTOR([255] * LANES))):
                vector = builder.select(builder.icmp_signed(comparison, vector, limit), limit, vector)
            parts.append(builder.trunc(vector, ir.VectorType(ir.IntType(8), LANES)))
        while len(parts) > 2:  # a shuffle takes two vectors of one length
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [_shuffled(builder, pair, range(2 * parts[0].type.count)) for pair in pairs]
        order = [part * LANES + lane for lane in range(LANES) for part in range(len(several))]
        builder.store(
            _shuffled(builder, parts, order), _as_vector(builder, values[0], ir.IntType(8), len(order)), align=1
        )

    return types.none(types.CPointer(types.uint8), several), generate


def _shuffled(builder: Any, pair: Any, order: Any) -> Any:
    return builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), len(order))(list(order)))


@intrinsic
def is_zero(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        each = builder.bitcast(builder.icmp_signed("!=", values[0], _VECTOR(None)), ir.IntType(LANES))
        return cgutils.is_null(builder, each)

    return types.boolean(_lanes), generate
