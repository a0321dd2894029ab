"""Runs seeded fuzz cases: a few by default, and many under `--long`."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

# Uniform choices reach far more kinds of case in the same time than shrinkable ones do.
RANDOMS = st.randoms(use_true_random=True)


def counts(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.long)])


def sweep(count, cases, test):
    options = settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    options(given(cases)(test))()
