"""The hash that defines a `Bernoulli` node. All arithmetic is modulo 2^32.

    row_key    = mix(row + low half of the seed)            row: the flat index of the leading subscripts
    column_key = mix(column + high half of the seed) | 1    column: the last subscript
    value      = int32(row_key * column_key) < threshold

This is multiply-shift hashing with a random key on each side. Rows and columns are mixed once each, so an
entry costs one multiplication and one comparison.
"""

# `mix` is `x ^= x >> shift; x *= multiplier` for each round, then a last `x ^= x >> FINAL_SHIFT`. These are
# the constants of Hash Prospector's lowbias32. Each multiplier is below 2^31, so no product overflows int64.
MIX_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
FINAL_SHIFT = 15


def compute_threshold(probability: float) -> int:
    """The int32 value below which a uniform int32 lies with this probability."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31
