"""The elementary functions, each with its one derivative rule. Every emitter prints all of them.

`if_positive(test, a, b)` is `a` where test > 0 and `b` elsewhere; `if_equal(left, right, a)` is `a` where the
two are equal and zero elsewhere. `if_nonzero(test, a)` is zero where test = 0, `if_not_less(left, right, a)`
is zero where left < right, and both are `a` elsewhere, including at NaN. `relu` keeps NaN.
`detach` is its argument, with no gradient.
`difference(a, b)` is a - b. No sum is distributed over it, so a large common offset cancels in each term.
`parity(count)` is 1 for an odd integer and 0 for an even one.
`counted(a, count)` is `a`. As the body of a maximum, it counts as `count` tied candidates in the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from commutant_compiler.ir.algebra import ZERO, add, call, mul, subtract
from commutant_compiler.ir.nodes import Expr


@dataclass(frozen=True)
class Function:
    # From (cotangent, result, *arguments) to each argument's cotangent. A rule that needs only the result
    # lets the forward pass drop the argument.
    pull_back: Callable[..., tuple[Expr, ...]]
    cheap: bool = False


FUNCTIONS = {
    "counted": Function(lambda g, y, x, count: (g, ZERO)),
    "detach": Function(lambda g, y, x: (ZERO,), cheap=True),
    "difference": Function(lambda g, y, a, b: (g, mul(-1, g)), cheap=True),
    "erf": Function(lambda g, y, x: (mul(2 / math.sqrt(math.pi), g, call("exp", mul(-1, x, x))),)),
    "exp": Function(lambda g, y, x: (mul(g, y),)),
    "expm1": Function(lambda g, y, x: (mul(g, call("exp", x)),)),
    "if_equal": Function(lambda g, y, left, right, a: (ZERO, ZERO, call("if_equal", left, right, g))),
    "if_nonzero": Function(lambda g, y, test, a: (ZERO, call("if_nonzero", test, g)), cheap=True),
    "if_not_less": Function(lambda g, y, left, right, a: (ZERO, ZERO, call("if_not_less", left, right, g))),
    "if_positive": Function(
        lambda g, y, test, a, b: (ZERO, call("if_positive", test, g, 0), call("if_positive", test, 0, g)),
        cheap=True,
    ),
    "log": Function(lambda g, y, x: (mul(g, call("reciprocal", x)),)),
    "log1p": Function(lambda g, y, x: (mul(g, call("reciprocal", add(1, x))),)),
    "parity": Function(lambda g, y, x: (ZERO,)),
    "reciprocal": Function(lambda g, y, x: (mul(-1, g, y, y),)),
    "relu": Function(lambda g, y, x: (call("if_nonzero", y, g),), cheap=True),
    "rsqrt": Function(lambda g, y, x: (mul(-0.5, g, y, y, y),)),
    "sigmoid": Function(lambda g, y, x: (mul(g, y, subtract(1, y)),)),
    "tanh": Function(lambda g, y, x: (mul(g, subtract(1, mul(y, y))),)),
}
# These test for ties, so every pass must compute their first argument with the same rounding.
TIE_TESTS = ("if_equal", "if_not_less")


def isolate_nan(x: Expr) -> Expr:
    """NaN where `x` is NaN, and zero elsewhere, including at infinities."""
    return call("relu", call("if_positive", x, 0, x))
