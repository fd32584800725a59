"""Define a Numba type for `WIDTH` float64 values that move through the processor together.

Each value is a SIMD "lane", and usually belongs to one pixel. LLVM will not vectorise a loop over
pixels that has loops over bands inside it. With this type a kernel is written as for one pixel,
with ordinary operators, and works on `WIDTH` pixels at a time.

The functions here can be called only inside a kernel, and without their first argument, which is
Numba's own. None of them checks bounds: arrays must be C-contiguous and padded to a multiple of
`WIDTH`.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dustsep.kernels.jit import FAST_MATH

Lanes = Any  # how kernels annotate values of the Numba types below
Scratch = Any


def _width() -> int:
    # Two registers' worth, so that one load of a coefficient serves both.
    features = getattr(numba.config, "CPU_FEATURES", None)
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return 16 if "+avx512f" in features else 8


WIDTH = _width()
REGISTERS = 16 if WIDTH == 16 else 8  # how many sets of lanes the processor holds at once
_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.DoubleType(), WIDTH)
_INTEGERS = ir.VectorType(ir.IntType(64), WIDTH)
_FLAGS = sorted(FAST_MATH - {"reassoc"})  # the order of operations in a kernel is deliberate


class _LanesType(types.Type):
    pass


class _ChoiceType(types.Type):
    pass


_lanes = _LanesType(f"lanes{WIDTH}")
_choice = _ChoiceType(f"choice{WIDTH}")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(_ChoiceType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(ir.IntType(1), WIDTH))
)


def _repeat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, WIDTH), None))


def _as_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        _repeat(builder, context.cast(builder, value, kind, types.float64))
        if isinstance(kind, types.Number)
        else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _emitting(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that calls `emit(builder, *arguments)`, with scalars made lanes."""
    return lambda context, builder, signature, arguments: emit(
        builder, *_as_lanes(context, builder, signature, arguments)
    )


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **options)


def _define(symbol: Any, result: Any, emit: Callable[..., Any], operand: Any = _lanes) -> None:
    pairs = [(operand, operand)]
    if operand is _lanes:
        pairs += [(_lanes, types.Number), (types.Number, _lanes)]
    for pair in pairs:
        lower_builtin(symbol, *pair)(_emitting(emit))

    @type_callable(symbol)
    def choose(_: Any) -> Any:
        return lambda left, right: result if operand in (left, right) else None


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FLAGS)


for _symbols, _instruction in (
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv, operator.itruediv), "fdiv"),
):
    for _symbol in _symbols:
        _define(_symbol, _lanes, _arithmetic(_instruction))
_define(operator.lt, _choice, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.gt, _choice, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define(operator.and_, _choice, lambda builder, a, b: builder.and_(a, b), _choice)


@intrinsic
def repeat(_: Any, value: Any) -> Any:
    """Return lanes that all hold the same number."""
    return _lanes(value), _emitting(lambda builder, lanes: lanes)


@intrinsic
def where(_: Any, choice: Any, chosen: Any, otherwise: Any) -> Any:
    """Return `chosen` in the lanes where `choice` is true and `otherwise` in the rest."""
    return _lanes(choice, chosen, otherwise), _emitting(ir.IRBuilder.select)


@intrinsic
def is_all(_: Any, choice: Any) -> Any:
    """Return whether `choice` is true in every lane."""
    bits = ir.IntType(WIDTH)
    return types.boolean(choice), _emitting(
        lambda builder, x: builder.icmp_unsigned("==", builder.bitcast(x, bits), bits(-1))
    )


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """Return the square root of each lane."""
    name = f"llvm.sqrt.v{WIDTH}f64"
    return _lanes(value), _emitting(lambda builder, x: _call(builder, name, _FLOATS, x))


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Return the sum across the lanes, as one float64."""
    name, double = f"llvm.vector.reduce.fadd.v{WIDTH}f64", ir.DoubleType()
    return types.float64(value), _emitting(
        lambda builder, x: _call(builder, name, double, double(0), x, fastmath=("reassoc",))
    )


def _each(value: int) -> Any:
    return ir.Constant(_INTEGERS, [value] * WIDTH)


@intrinsic
def shift_exponent(_: Any, value: Any, rounded: Any) -> Any:
    """Return `value` × 2ⁿ in each lane, by adding the integer n to its binary exponent.

    `rounded` must be n + 1.5 × 2⁵², a float that has n in its last bits.
    """

    def emit(builder: Any, x: Any, n: Any) -> Any:
        shift = builder.shl(builder.bitcast(n, _INTEGERS), _each(52))
        return builder.bitcast(builder.add(builder.bitcast(x, _INTEGERS), shift), _FLOATS)

    return _lanes(value, rounded), _emitting(emit)


@intrinsic
def mantissa(_: Any, value: Any) -> Any:
    """Return the mantissa m, in [1, 2), of each lane's positive value m × 2ⁿ."""

    def emit(builder: Any, x: Any) -> Any:
        fraction = builder.and_(builder.bitcast(x, _INTEGERS), _each((1 << 52) - 1))
        return builder.bitcast(builder.or_(fraction, _each(1023 << 52)), _FLOATS)

    return _lanes(value), _emitting(emit)


@intrinsic
def exponent(_: Any, value: Any) -> Any:
    """Return the exponent n, as a float, of each lane's positive value m × 2ⁿ with m in [1, 2)."""

    def emit(builder: Any, x: Any) -> Any:
        biased = builder.lshr(builder.bitcast(x, _INTEGERS), _each(52))
        placed = builder.bitcast(builder.or_(biased, _each(1075 << 52)), _FLOATS)  # 2⁵² + biased
        return builder.fsub(placed, ir.Constant(_FLOATS, [2.0**52 + 1023] * WIDTH))

    return _lanes(value), _emitting(emit)


@intrinsic
def log(_: Any, value: Any) -> Any:
    """Return the natural logarithm of each lane.

    It works on one lane at a time and is slow, so keep it out of loops.
    """
    name = f"llvm.log.v{WIDTH}f64"
    return _lanes(value), _emitting(lambda builder, x: _call(builder, name, _FLOATS, x))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = builder.gep(array.data, [arguments[1]], inbounds=True)
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), WIDTH)
    return builder.bitcast(first, vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """Return `array.flat[start : start + WIDTH]` as lanes, widening float32 to float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_address(context, builder, signature, arguments), align=4)
        return builder.fpext(values, _FLOATS) if array.dtype == types.float32 else values

    if array.layout == "C" and isinstance(array.dtype, types.Float):
        return _lanes(array, types.intp), generate
    return None


@intrinsic
def store(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Write the lanes of `value` to `array.flat[start : start + WIDTH]`, in a float64 array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    if array.layout == "C" and array.dtype == types.float64:
        return types.none(array, types.intp, _lanes), generate
    return None


@intrinsic
def has_bits(_: Any, flags: Any, start: Any, bits: Any) -> Any:
    """Return, for each of `flags[start : start + WIDTH]`, whether it has all of `bits` set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_address(context, builder, signature, arguments), align=1)
        wanted = _repeat(builder, arguments[2])
        return builder.icmp_unsigned("==", builder.and_(values, wanted), wanted)

    return _choice(flags, types.intp, flags.dtype), generate


def _prefetching(locality: int) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        read, is_data = _INT32(0), _INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, _INT32(locality), is_data)

    return generate


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Start to fetch the cache line at `array.flat[start]`, which may lie past the end."""
    return types.none(array, types.intp), _prefetching(2)


@intrinsic
def prefetch_near(_: Any, array: Any, start: Any) -> Any:
    """As `prefetch`, but into the first-level cache, for values that are needed very soon."""
    return types.none(array, types.intp), _prefetching(3)


@intrinsic(prefer_literal=True)
def scratch(_: Any, count: Any) -> Any:
    """Return room on the stack for `count` sets of lanes, with no initial values.

    Call it outside loops. Where `count` is a constant and every index is known at compile time, the
    values stay in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(count, types.IntegerLiteral):
            return cgutils.alloca_once(builder, _FLOATS, size=count.literal_value)
        return builder.alloca(_FLOATS, size=arguments[0])

    return types.CPointer(_lanes)(count), generate


@intrinsic
def zeros(_: Any, count: Any) -> Any:
    """Return room on the stack for `count` sets of lanes, as `scratch` does, filled with zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.alloca(_FLOATS, size=arguments[0])
        cgutils.memset(builder, values, builder.mul(arguments[0], arguments[0].type(8 * WIDTH)), 0)
        return values

    return types.CPointer(_lanes)(types.intp), generate


@intrinsic
def element(_: Any, integers: Any, index: Any) -> Any:
    """Return `integers[index]` for a tuple of integers that may be empty.

    Numba cannot type plain indexing of an empty tuple, even in a loop that never runs.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = context.get_constant(types.intp, 0)
        for position in range(len(integers)):
            is_here = builder.icmp_signed("==", arguments[1], arguments[1].type(position))
            value = builder.select(is_here, builder.extract_value(arguments[0], position), value)
        return value

    return types.intp(integers, types.intp), generate
