"""The kernels build for real GPUs. Triton can't build while its interpreter is on, so a new process does."""

import json
import subprocess
import sys

import pytest

from tests.paths import ROOT

pytest.importorskip("triton", reason="Triton is not installed")

# The minimum shared memory per program, in bytes, on the GPUs of each target's generation.
SHARED_MEMORY_LIMITS = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


def build_kernels(target, *arguments):
    command = [sys.executable, "-m", "benchmarks.offline", "--json", "--target", target, *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    assert {row["pass"] for row in rows} == {"forward", "backward"}
    assert all(row["registers"] > 0 and row["shared_bytes"] <= SHARED_MEMORY_LIMITS[target] for row in rows)
    return rows


def test_a_large_layer_has_vector_loads_tensor_cores_and_no_spills():
    rows = build_kernels("sm_90", "2to2-1x2048x64", "--dtype", "float32", "bfloat16")
    assert [row for row in rows if row["spilled_bytes"]] == []
    assert all(row["vector_loads"] for row in rows)
    for dtype, on_tensor_cores in (("float32", False), ("bfloat16", True)):
        matmul_rows = [
            row for row in rows if row["dtype"] == dtype and row["kernel"] in ("compute_y", "compute_grad_x")
        ]
        assert [row["other_loads"] for row in matmul_rows] == [0, 0]
        assert [row["tensor_core_instructions"] > 0 for row in matmul_rows] == [on_tensor_cores] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        "2to2-ragged-64x64x33 --dtype float16",
        "2to2-ragged-65536x200x16 --dtype float64",  # 64-bit indices
        "2to2-8x128x64 --dtype float32 --fourier",
        "1to1-32x4096x64 --dtype tf32",
    ],
)
def test_other_kernels_do_not_spill(arguments):
    assert [row for row in build_kernels("sm_90", *arguments.split()) if row["spilled_bytes"]] == []


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_targets(target):
    rows = build_kernels(target, "2to2-ragged-32x64x32", "--dtype", "bfloat16")
    assert any(row["tensor_core_instructions"] for row in rows)
