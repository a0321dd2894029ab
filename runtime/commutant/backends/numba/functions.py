"""The IR's elementary functions on vectors. The common ones are series in float32; the rest call libm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from commutant.backends.numba.builder import INT32, LlvmBuilder
from commutant.backends.numba.vectors import call_intrinsic


@dataclass(frozen=True)
class _Lanes:
    """An LLVM vector with arithmetic."""

    builder: Any
    value: Any

    def _get_llvm_value(self, other: _Lanes | float) -> Any:
        return other.value if isinstance(other, _Lanes) else self.value.type(other)

    def _apply_binary(self, instruction: str, other: _Lanes | float) -> _Lanes:
        apply = getattr(self.builder, instruction)
        return _Lanes(self.builder, apply(self.value, self._get_llvm_value(other), flags=("contract",)))

    def __add__(self, other: _Lanes | float) -> _Lanes:
        return self._apply_binary("fadd", other)

    def __mul__(self, other: _Lanes | float) -> _Lanes:
        return self._apply_binary("fmul", other)

    def __rtruediv__(self, other: float) -> _Lanes:
        return _Lanes(self.builder, self._get_llvm_value(other))._apply_binary("fdiv", self)

    @property
    def is_float32(self) -> bool:
        return isinstance(self.value.type.element, ir.FloatType)

    def select_where(
        self, comparison: str, bound: float, then: _Lanes | float, otherwise: _Lanes | float
    ) -> _Lanes:
        """NaN takes `otherwise`."""
        test = self.builder.fcmp_ordered(comparison, self.value, self._get_llvm_value(bound))
        return _Lanes(
            self.builder,
            self.builder.select(test, self._get_llvm_value(then), self._get_llvm_value(otherwise)),
        )

    def call_llvm(self, name: str, *others: _Lanes) -> _Lanes:
        return _Lanes(
            self.builder, call_intrinsic(self.builder, name, self.value, *(o.value for o in others))
        )

    def evaluate_polynomial(self, coefficients: Sequence[float]) -> _Lanes:
        result = self * coefficients[-1] + coefficients[-2]
        for coefficient in reversed(coefficients[:-2]):
            result = result * self + coefficient
        return result

    def call_libm(self, name: str) -> _Lanes:
        builder, element = self.builder, self.value.type.element
        lanes = builder.allocate_with(self.value)
        with builder.loop_range(self.value.type.count) as (index, _):
            lane = builder.gep(builder.bitcast(lanes, element.as_pointer()), [index])
            builder.store(
                builder.call_external(name + "f" * self.is_float32, element, builder.load(lane)), lane
            )
        return _Lanes(builder, builder.load(lanes))


def _exp(x: _Lanes) -> _Lanes:
    """2^k exp(r), with |r| <= ln(2) / 2."""
    if not x.is_float32:
        return x.call_libm("exp")
    builder = x.builder
    clamped = x.select_where(">", 89.0, 89.0, x.select_where("<", -104.0, -104.0, x))
    k = (clamped * (1 / math.log(2))).call_llvm("rint")
    leading = 355 / 512  # ln(2) to so few bits that its product with k is exact
    result = (k * (leading - math.log(2)) + (k * -leading + clamped)).evaluate_polynomial(
        [1 / math.factorial(p) for p in range(8)]
    )
    integers = ir.VectorType(INT32, x.value.type.count)
    power = builder.fptosi(k.select_where(">", -200.0, k, 0.0).value, integers)
    half = builder.ashr(power, integers([1] * integers.count))
    # In two steps, since 2^k itself may be out of range.
    for exponent in (half, builder.sub(power, half)):
        bits = builder.shl(
            builder.add(exponent, integers([127] * integers.count)), integers([23] * integers.count)
        )
        result = result * _Lanes(builder, builder.bitcast(bits, x.value.type))
    return result


def _expm1(x: _Lanes) -> _Lanes:
    if not x.is_float32:
        return x.call_libm("expm1")
    near = x * x.evaluate_polynomial([1 / math.factorial(p) for p in range(1, 8)])
    return x.call_llvm("fabs").select_where("<", 0.35, near, _exp(x) + -1.0)


def _tanh(x: _Lanes) -> _Lanes:
    if not x.is_float32:
        return x.call_libm("tanh")
    size = x.call_llvm("fabs")
    near = x * (x * x).evaluate_polynomial([1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return size.select_where(
        "<", 0.35, near, (-2.0 / (_exp(size * 2.0) + 1.0) + 1.0).call_llvm("copysign", x)
    )


def _erf(x: _Lanes) -> _Lanes:
    """Taylor's series near zero, and elsewhere Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7."""
    if not x.is_float32:
        return x.call_libm("erf")
    size = x.call_llvm("fabs")
    near = x * (x * x).evaluate_polynomial(
        [2 / math.sqrt(math.pi) * (-1) ** p / math.factorial(p) / (2 * p + 1) for p in range(7)]
    )
    t = 1.0 / (size * 0.3275911 + 1.0)
    tail = (
        t
        * t.evaluate_polynomial([0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
        * _exp(x * x * -1.0)
    )
    return size.select_where("<", 0.6, near, (tail * -1.0 + 1.0).call_llvm("copysign", x))


def _wrap_unary(function: Callable[[_Lanes], _Lanes]) -> Callable[[LlvmBuilder, Any], Any]:
    return lambda builder, x: function(_Lanes(builder, x)).value


erf, exp, expm1, tanh = _wrap_unary(_erf), _wrap_unary(_exp), _wrap_unary(_expm1), _wrap_unary(_tanh)
detach = _wrap_unary(lambda x: x)
log = _wrap_unary(lambda x: x.call_libm("log"))
log1p = _wrap_unary(lambda x: x.call_libm("log1p"))
parity = _wrap_unary(lambda x: (x * 0.5).call_llvm("floor") * -2.0 + x)
reciprocal = _wrap_unary(lambda x: 1.0 / x)
relu = _wrap_unary(lambda x: x.select_where("<", 0.0, 0.0, x))
rsqrt = _wrap_unary(lambda x: 1.0 / x.call_llvm("sqrt"))
sigmoid = _wrap_unary(lambda x: 1.0 / (_exp(x * -1.0) + 1.0))


def maximum(builder: LlvmBuilder, best: Any, other: Any) -> Any:
    """Keeps NaN."""
    larger = builder.select(builder.fcmp_ordered(">", other, best), other, best)
    return builder.select(builder.fcmp_unordered("!=", other, other), other, larger)


def counted(builder: LlvmBuilder, value: Any, count: Any) -> Any:
    return value


def if_equal(builder: LlvmBuilder, left: Any, right: Any, then: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", left, right), then, then.type(None))


def if_not_less(builder: LlvmBuilder, left: Any, right: Any, then: Any) -> Any:
    return builder.select(builder.fcmp_unordered(">=", left, right), then, then.type(None))


def if_nonzero(builder: LlvmBuilder, test: Any, then: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", test, test.type(None)), then, then.type(None))


def difference(builder: LlvmBuilder, left: Any, right: Any) -> Any:
    return builder.fsub(left, right)


def if_positive(builder: LlvmBuilder, test: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", test, test.type(None)), then, otherwise)
