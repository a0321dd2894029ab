"""Running a dense model on tensors that are split over several processes."""

from commutant.distributed.model import Sharded

__all__ = ["Sharded"]
