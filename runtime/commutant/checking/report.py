"""The results of a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from commutant.checking.cases import Case, Example
from commutant_compiler.errors import escape_control_characters

if TYPE_CHECKING:
    from rich.console import RenderableType

# vacuous: it passed, but could not have failed. partial: it passed, but some of it was too large to run.
Status = Literal["passed", "failed", "vacuous", "partial", "skipped"]
STYLES = {"passed": "green", "failed": "bold red", "vacuous": "yellow", "partial": "yellow", "skipped": "dim"}

MAX_PRINTED_ENTRIES = 48


class VacuousCheckWarning(UserWarning):
    """The check passed, but a wrong model would have passed too."""


@dataclass(frozen=True)
class Result:
    """One property's result. A failure on a drawn example has the smallest `case` that was found."""

    name: str
    status: Status
    detail: str
    case: Case | None = None
    cause: BaseException | None = field(default=None, repr=False)


@dataclass(frozen=True, repr=False)
class Report:
    results: tuple[Result, ...]
    notes: tuple[str, ...]

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.status == "failed")

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def vacuous(self) -> bool:
        """Whether equivariance passed although no example could have failed."""
        return any(result.name == "equivariance" and result.status == "vacuous" for result in self.results)

    def __getitem__(self, name: str) -> Result:
        """The property's result. Of several, as for completeness, the first that did not pass, if any."""
        named = [result for result in self.results if result.name == name]
        if not named:
            raise KeyError(name)
        return min(named, key=lambda result: (result.status != "failed", result.status == "passed"))

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        if self.failures:
            return f"Failed: {', '.join(dict.fromkeys(result.name for result in self.failures))}."
        return "Passed, but vacuously: this says nothing about equivariance." if self.vacuous else "Passed."

    def _format_footer(self) -> list[str]:
        examples = [
            line
            for result in self.failures
            if result.case
            for line in _describe_case(result.name, result.case)
        ]
        return [escape_control_characters(line) for line in (*self.notes, *examples)]

    def __str__(self) -> str:
        width = max(len(result.name) for result in self.results)
        rows = [f"{result.name:{width}}  {result.status:7}  {result.detail}" for result in self.results]
        return "\n".join([*map(escape_control_characters, rows), *self._format_footer(), self.summary])

    __repr__ = __str__

    def __rich__(self) -> RenderableType:
        from rich import box
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        # Text, never markup: details hold brackets and users' names.
        table = Table("Property", "Result", Column("Detail", overflow="fold"), box=box.SIMPLE_HEAD)
        for result in self.results:
            detail = Text(escape_control_characters(result.detail))
            table.add_row(Text(result.name), Text(result.status, STYLES[result.status]), detail)
        style = STYLES["failed" if self.failures else "vacuous" if self.vacuous else "passed"]
        return Group(table, *map(Text, self._format_footer()), Text(self.summary, style))


def _describe_case(name: str, case: Case) -> list[str]:
    lines = [f"Smallest example for {name}: {case.example!r}"]
    if sum(x.numel() for x in case.inputs.values()) <= MAX_PRINTED_ENTRIES:
        for input_name, x in case.inputs.items():
            lines.append(f"  {input_name} = {x.double().round(decimals=3).tolist()}")
        for table in case.signature.tables if case.example.maps else ():
            lines.append(f"  g {table} = {case.moved_inputs[table].tolist()}")
    return lines


class CheckFailed(AssertionError):
    """A property does not hold. `failure` is the first that failed, and `report` has them all."""

    def __init__(self, report: Report, rerun: Callable[[Example | None], Report] | None = None) -> None:
        super().__init__(report)
        self.report, self.failure, self._rerun = report, report.failures[0], rerun

    @property
    def case(self) -> Case | None:
        """The shrunk example's tensors and group element. A failure of completeness has none."""
        return self.failure.case

    @property
    def example(self) -> Example | None:
        return self.case.example if self.case else None

    def replay(self) -> Report:
        """Check the model, as it is now, on the shrunk example. It raises again until the model is fixed."""
        if self._rerun is None:
            raise RuntimeError("the model stayed in another process; call check(model, replay=error.example)")
        return self._rerun(self.example)

    def __reduce__(self) -> tuple[type[CheckFailed], tuple[Report]]:
        return type(self), (self.report,)

    def __str__(self) -> str:
        lines = [
            escape_control_characters(f"{self.failure.name}: {self.failure.detail}"),
            "",
            str(self.report),
        ]
        if self.example:
            lines.append(
                "To run an example again, pass it to check as `replay=commutant.checking.Example(...)`."
            )
        return "\n".join(lines)
