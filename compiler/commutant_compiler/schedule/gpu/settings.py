"""The dtypes and tile sizes for which a GPU kernel is scheduled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numerics:
    """The types that a kernel is printed for."""

    dtype: str = "float32"
    precision: str = "ieee"  # of products of float32 tiles; or "tf32"
    wide_indices: bool = False  # for 2^30 rows and more; offsets are 64-bit either way

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def half(self) -> bool:
        return self.dtype != self.accumulator

    @property
    def tensor_cores(self) -> bool:
        return self.dtype != "float32" or self.precision != "ieee"


@dataclass(frozen=True)
class Tiling:
    """How many float32 values a program holds, by the kind of its sub-kernel."""

    name: str
    warps: int
    stages: int
    product: int  # results of a matrix product
    elementwise: int
    pooled: int  # results of any other sum over axes

    @property
    def options(self) -> dict[str, int]:
        """What a kernel is compiled with."""
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
