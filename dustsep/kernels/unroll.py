"""Turn small nested loops into straight-line code, as LLVM does not when they are triangular."""

import operator
from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.extending import intrinsic


class _Traced:
    """This represents a value in the kernel being compiled. An operator on it emits that step."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder, self.kind, self.value = context, builder, kind, value

    def apply(self, operation: Any, *operands: Any) -> "_Traced":
        """Emit the code for `operation(*operands)`, and return its result as a traced value."""
        context, typing = self.context, self.context.typing_context
        kinds = [
            x.kind if isinstance(x, _Traced) else typing.resolve_value_type(x) for x in operands
        ]
        values = [
            x.value if isinstance(x, _Traced) else context.get_constant(kind, x)
            for x, kind in zip(operands, kinds, strict=True)
        ]
        function = typing.resolve_value_type(operation)
        signature = typing.resolve_function_type(function, tuple(kinds), {})
        result = context.get_function(function, signature)(self.builder, values)
        return _Traced(context, self.builder, signature.return_type, result)

    def __getitem__(self, index: int) -> "_Traced":
        return self.apply(operator.getitem, self, index)

    def __setitem__(self, index: int, value: "_Traced") -> None:
        self.apply(operator.setitem, self, index, value)

    def __add__(self, other: Any) -> "_Traced":
        return self.apply(operator.add, self, other)

    def __sub__(self, other: Any) -> "_Traced":
        return self.apply(operator.sub, self, other)

    def __mul__(self, other: Any) -> "_Traced":
        return self.apply(operator.mul, self, other)

    def __rtruediv__(self, other: Any) -> "_Traced":
        return self.apply(operator.truediv, other, self)


def unrolled(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function(size, *scratches)` callable in a kernel as `function(tuple, *scratches)`.

    The function runs once, as Python, while the kernel compiles, and each operation on the
    scratches is recorded as compiled code. `size` is the length of the tuple, which Numba knows at
    compile time.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = signature.args[1]
        scratches = [
            _Traced(context, builder, kind, builder.extract_value(arguments[1], position))
            for position, kind in enumerate(kinds)
        ]
        function(len(signature.args[0]), *scratches)

    @intrinsic
    def call(_: Any, sized: Any, *scratches: Any) -> Any:
        return types.none(sized, types.StarArgTuple.from_types(scratches)), generate

    traced: Callable[..., None] = call
    return traced
