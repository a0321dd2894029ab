"""Property-based checks of equivariant models."""

from commutant.checking.cases import Example
from commutant.checking.report import CheckFailed, Report, Result, VacuousCheckWarning
from commutant.checking.run import check

__all__ = ["CheckFailed", "Example", "Report", "Result", "VacuousCheckWarning", "check"]
