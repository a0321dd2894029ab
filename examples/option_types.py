"""The options that the scripts share, and their types."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

import torch

MAX_SEED = 2**32 - 1


def random_seed(text: str) -> int:
    if not 0 <= int(text) <= MAX_SEED:
        raise argparse.ArgumentTypeError(f"it must be from 0 to {MAX_SEED:,}")
    return int(text)


def positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("it must be positive")
        return kind(text)

    return positive_number


def add_backend_and_device(parser: argparse.ArgumentParser) -> None:
    def device(text: str) -> str:
        if text == "cuda" and not torch.cuda.is_available():
            raise argparse.ArgumentTypeError("PyTorch finds no CUDA device")
        return text

    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--backend", choices=("auto", "torch", "numba", "triton"), default="auto")
    parser.add_argument("--device", type=device, choices=("cpu", "cuda"), default=default)
