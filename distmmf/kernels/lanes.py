"""Explicit SIMD for kernels: 64 bytes of an array as one value, on any processor that LLVM knows.

The compiler's own vectorizer cannot know that a tuple's rows are distinct, and on short rows its overlap tests and
scalar tails cost more than the arithmetic. Positions count elements from the start of a C-contiguous array.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LANE_BYTES = 64

# Numba's annotations count the typing context among an intrinsic's arguments.
intrinsic: Any = extending.intrinsic


class Lanes(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        self.dtype, self.count = dtype, 8 * LANE_BYTES // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager[lanes.dtype].get_value_type(), lanes.count))


def _address(context: Any, builder: Any, array_type: Any, array: Any, position: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Lanes(array_type.dtype))
    return builder.bitcast(builder.gep(data, [position]), vector.as_pointer())


def _spread(builder: Any, scalar: Any, count: int) -> Any:
    first = builder.insert_element(
        ir.VectorType(scalar.type, count)(ir.Undefined), scalar, cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, count)(None))


def _first_lanes(builder: Any, room: Any, count: int) -> Any:
    numbers = ir.VectorType(cgutils.int32_t, count)(list(range(count)))
    return builder.icmp_signed("<", numbers, _spread(builder, builder.trunc(room, cgutils.int32_t), count))


def _call_masked(builder: Any, action: str, lanes: Lanes, returned: Any, args: list[Any]) -> Any:
    name = f"llvm.masked.{action}.v{lanes.count}f{lanes.dtype.bitwidth}.p0"
    signature = ir.FunctionType(returned, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def load(_: Any, array: Any, position: Any, room: Any) -> Any:
    """The lanes from `position` on. Only the first `room` are read; the rest are zero."""
    lanes = Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, room = _address(context, builder, array, *args[:2]), args[2]
        vector = context.get_value_type(lanes)
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed(">=", room, room.type(lanes.count)), True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with part:
                masked = [address, cgutils.int32_t(1), _first_lanes(builder, room, lanes.count), vector(None)]
                builder.store(_call_masked(builder, "load", lanes, vector, masked), result)
        return builder.load(result)

    return lanes(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, position: Any, room: Any, lanes: Any) -> Any:
    """Write the first `room` lanes, or all of them, from `position` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, room, value = _address(context, builder, array, *args[:2]), args[2], args[3]
        with builder.if_else(builder.icmp_signed(">=", room, room.type(lanes.count)), True) as (whole, part):
            with whole:
                builder.store(value, address, align=1)
            with part:
                masked = [value, address, cgutils.int32_t(1), _first_lanes(builder, room, lanes.count)]
                _call_masked(builder, "store", lanes, ir.VoidType(), masked)

    return types.none(array, types.intp, types.intp, lanes), generate


@intrinsic
def lane_count(_: Any, array: Any) -> Any:
    """How many of the array's elements make one value. Unlike `itemsize`, it is known at compile time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.intp, Lanes(array.dtype).count)

    return types.intp(array), generate


@intrinsic
def zeros(_: Any, array: Any) -> Any:
    """Zero in every lane, in the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant_null(signature.return_type)

    return Lanes(array.dtype)(array), generate


@intrinsic
def multiply_add(_: Any, factor: Any, lanes: Any, total: Any) -> Any:
    """`factor * lanes + total`, where the factor is a number or lanes."""
    is_number = not isinstance(factor, Lanes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        spread = _spread(builder, args[0], lanes.count) if is_number else args[0]
        name = f"llvm.fmuladd.v{lanes.count}f{lanes.dtype.bitwidth}"
        signature = ir.FunctionType(spread.type, [spread.type] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, name), [spread, *args[1:]]
        )

    return lanes(lanes.dtype if is_number else lanes, lanes, lanes), generate


@intrinsic
def sum_lanes(_: Any, lanes: Any) -> Any:
    """The sum of all lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = args[0].type.element
        name = f"llvm.vector.reduce.fadd.v{lanes.count}f{lanes.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(number, [number, args[0].type]), name
        )
        return builder.call(function, [number(0), args[0]], fastmath=("reassoc", "nsz"))

    return lanes.dtype(lanes), generate


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """The greater of the two in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return first(first, second), generate


@intrinsic
def widen(_: Any, array: Any, position: Any) -> Any:
    """The eight elements from `position` on, as lanes of float64."""
    lanes = Lanes(types.float64)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(array.dtype), lanes.count)
        address = builder.bitcast(_address(context, builder, array, *args), stored.as_pointer())
        return builder.fpext(builder.load(address, align=1), context.get_value_type(lanes))

    return lanes(array, types.intp), generate


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for the cache line at `position`, which will be read soon."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        for_reading, into_second_level, of_data = map(cgutils.int32_t, (0, 2, 1))
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, for_reading, into_second_level, of_data])

    return types.none(array, types.intp), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set in an integer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate
