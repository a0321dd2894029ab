"""The elementary functions in Triton. They use no libdevice, which the interpreter lacks."""

from commutant_compiler.codegen.hashing import FINAL_SHIFT, MIX_ROUNDS

# The text of each function, with a pair of braces for each argument.
TEMPLATES = {
    "difference": "{} - {}",
    "erf": "tl.erf({})",
    "exp": "tl.exp({})",
    "expm1": "expm1({})",
    "if_equal": "tl.where({} == {}, {}, 0.0)",
    "if_nonzero": "tl.where({} == 0, 0.0, {})",
    "if_not_less": "tl.where({} < {}, 0.0, {})",
    "if_positive": "tl.where({} > 0, {}, {})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
    "parity": "({0} - 2.0 * tl.floor(0.5 * {0}))",
    "reciprocal": "1.0 / {}",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "rsqrt": "tl.rsqrt({})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{}))",
    "tanh": "tanh({})",
}

# The definitions that a module needs if it calls these.
HELPERS = {
    "mix_bits": "\n    ".join(
        [
            "@triton.jit\ndef mix_bits(counter):",
            "x = counter.to(tl.uint32)",
            *(
                f"x = tl.mul(x ^ (x >> {shift}), {factor:#x}, sanitize_overflow=False)"
                for shift, factor in MIX_ROUNDS
            ),
            f"return (x ^ (x >> {FINAL_SHIFT})).to(tl.int32)",
        ]
    ),
    "carry": """\
@triton.jit
def carry(total, pending):
    # Moves pending into total. What rounding leaves behind stays pending, unless the total is not finite.
    moved = total + pending
    error = pending - (moved - total)
    return moved, tl.where(tl.abs(error) < float("inf"), error, 0.0)""",
    "expm1": """\
@triton.jit
def expm1(x):
    power = tl.exp(x)
    # Near zero, power - 1 cancels; the quotient undoes the rounding of power.
    near = tl.where(power == 1, x, (power - 1.0) * x / tl.log(power))
    return tl.where(tl.abs(x) < 1, near, power - 1.0)""",
    "log1p": """\
@triton.jit
def log1p(x):
    # The quotient undoes the rounding of 1 + x.
    rounded = (1.0 + x) - 1.0
    correction = tl.where(rounded == x, 1.0, x / rounded)
    return tl.where(rounded == 0, x, tl.log(1.0 + x) * correction)""",
    "tanh": """\
@triton.jit
def tanh(x):
    power = -2.0 * tl.abs(x)
    decay = tl.exp(power)
    # Near zero, 1 - decay cancels; the quotient undoes the rounding of decay.
    near = tl.where(decay == 1, -power, (1.0 - decay) * power / tl.log(decay))
    magnitude = tl.where(power > -1, near, 1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -magnitude, magnitude)""",
}
