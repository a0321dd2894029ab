"""Running one property on Hypothesis, without side effects."""

from __future__ import annotations

import contextlib
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import hypothesis
from hypothesis import configuration
from hypothesis.errors import NoSuchExample, Unsatisfiable

from commutant.checking.cases import Example

# How many more examples may run once one has failed. After that, the smallest failure is reported.
SHRINK_RUNS = 300


@dataclass(frozen=True)
class Outcome:
    """The result of one example. If it passed but could not have failed, `vacuous_reason` says why.

    A `trivial` one is vacuous by chance, so it is discarded and another is drawn.
    """

    failure: str | None = None
    error: float = 0.0
    vacuous_reason: str | None = None
    trivial: bool = False
    cause: BaseException | None = None


@contextlib.contextmanager
def use_temporary_storage() -> Iterator[None]:
    """Hypothesis writes caches to the working directory even when it has no database."""
    previous = vars(configuration).get("__hypothesis_home_directory")  # it has a setter, but no getter
    with tempfile.TemporaryDirectory(prefix="commutant-check-") as directory:
        configuration.set_hypothesis_home_dir(directory)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(previous)


def search_examples(
    strategy: hypothesis.strategies.SearchStrategy[Example],
    test: Callable[[Example], Outcome],
    examples: int,
    seed: int,
) -> list[tuple[Example, Outcome]]:
    """The shrunk failure alone if there is one, or else every example that ran."""
    # Each example runs once, so a model that is not repeatable cannot confuse the shrinker.
    outcomes: dict[str, tuple[Example, Outcome]] = {}
    shrink_runs: int | None = None

    def fails(example: Example) -> bool:
        nonlocal shrink_runs
        if repr(example) not in outcomes:
            if shrink_runs is not None:
                shrink_runs += 1
                if shrink_runs > SHRINK_RUNS:
                    return False
            outcomes[repr(example)] = example, test(example)
        _, outcome = outcomes[repr(example)]
        hypothesis.assume(not outcome.trivial)
        failed = outcome.failure is not None
        if failed and shrink_runs is None:
            shrink_runs = 0
        return failed

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    try:
        return [
            outcomes[repr(hypothesis.find(strategy, fails, settings=settings, random=random.Random(seed)))]
        ]
    except (NoSuchExample, Unsatisfiable):
        return list(outcomes.values())
