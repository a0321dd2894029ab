"""The register file for which a CPU kernel is scheduled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Registers:
    """A processor's vector registers, and the number of lanes in each."""

    count: int
    lanes: int
