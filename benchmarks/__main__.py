"""`python -m benchmarks` runs the dense suite. `python -m benchmarks.run` runs several suites."""

import sys

from benchmarks.suite import run_suite

if __name__ == "__main__":
    sys.exit(run_suite("dense"))
