"""Hypothesis strategies for your own tests: the ones that `commutant.check` draws from."""

from commutant.checking.action import GroupElement
from commutant.checking.cases import Case
from commutant.checking.layout import Layout
from commutant.checking.strategies import cases, elements, layouts

__all__ = ["Case", "GroupElement", "Layout", "cases", "elements", "layouts"]
