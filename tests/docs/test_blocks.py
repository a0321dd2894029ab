"""The code blocks of every page run, in order, in an empty directory."""

import importlib.util
import sys

import pytest
import torch

from commutant import backends
from commutant_compiler.frontend.build import build_graph
from tests.docs.block_runner import BlockRunner, use_torch_backend
from tests.docs.pages import DOCS, PAGES, get_blocks


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The globals of a new module. The working directory is empty, and on `sys.path`."""
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("page", "page.py"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        yield vars(module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_on_torch_backend(page, namespace):
    with use_torch_backend():
        BlockRunner(namespace).run_page(page)


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_with_kernels(page, namespace, auto_uses_kernels, monkeypatch):
    monkeypatch.setattr(backends, "list_available_backends", lambda device: ("torch", "numba"))
    BlockRunner(namespace, runs_benchmarks=True).run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_imports_pyg(page):
    """PyG cannot be imported with the latest torch, which the tests' stub of `torch.jit.script` hides."""
    python_blocks = [block for block in get_blocks(page) if block.language == "python"]
    assert [block.line for block in python_blocks if "torch_geometric" in block.text] == []


def test_spec_page_has_no_unused_layer(tmp_path):
    for block in get_blocks(DOCS / "spec.md"):
        if block.language == "yaml":
            (tmp_path / "spec.yaml").write_text(block.text, encoding="utf-8")
            graph = build_graph(tmp_path / "spec.yaml")
            assert sum(len(step.nodes) for step in graph.steps) == len(graph.nodes)


@pytest.mark.parametrize(
    ("language", "text", "error_type"),
    [
        ("python", "assert 1 == 2", AssertionError),
        ("python", "def test_it():\n    raise OSError", OSError),
        ("yaml", "group: S_n", ValueError),
        ("sh", "commutant specs --no-such-option", AssertionError),
        ("console", "$ commutant specs ign\n...\ngroup: S_m", AssertionError),
        ("py", "pass", KeyError),
    ],
)
def test_invalid_block_fails(namespace, tmp_path, language, text, error_type):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n```{language}\n{text}\n```\n", encoding="utf-8")
    with pytest.raises(error_type, match=r"page\.md:3"):
        BlockRunner(namespace).run_page(page)
