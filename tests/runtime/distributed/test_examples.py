"""Distributed runs of the examples match single-process runs, and only rank 0 prints or writes."""

import contextlib
import importlib
import io
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.integration.examples.test_graph_classification import three_families  # noqa: F401
from tests.integration.examples.test_link_prediction import files  # noqa: F401
from tests.integration.subgraphs.test_examples import SMILES


def run_example(script, *arguments):
    """Return the stdout of `script`, the checkpoint files that it writes, and each step's gradients."""
    gradients, stdout = [], io.StringIO()

    def record_gradients(optimizer, *_):
        gradients.append([p.grad.flatten().tolist() for g in optimizer.param_groups for p in g["params"]])

    with (
        register_optimizer_step_post_hook(record_gradients),
        contextlib.redirect_stdout(stdout),
        mock.patch("os.replace", wraps=os.replace) as replace_mock,
    ):
        importlib.import_module(script).main(list(map(str, arguments)))
    names = {os.path.basename(call.args[1]) for call in replace_mock.call_args_list}
    return stdout.getvalue(), {name for name in names if name.endswith((".safetensors", ".pt"))}, gradients


def assert_same_run(single_process, distributed, step_count):
    (stdout, written_files, gradients), (first, second) = single_process, distributed
    variable_text_pattern = r"[\d.]+|\S*/\S*| "
    assert re.sub(variable_text_pattern, "", first[0]) == re.sub(variable_text_pattern, "", stdout)
    assert first[1] == written_files and (stdout or written_files)
    assert second == ("", set(), first[2])
    assert len(first[2]) == len(gradients) >= step_count
    torch.testing.assert_close(first[2][:step_count], gradients[:step_count], rtol=1e-3, atol=1e-4)


def test_graph_classification(two_processes, three_families):  # noqa: F811
    # Nine graphs make a batch that splits evenly, and one that is empty on one rank.
    arguments = "graph_classification", *three_families, "--folds", 2, "--epochs", 1, "--batch-size", 8
    assert_same_run(
        run_example(*arguments, "--device", "cpu"),
        two_processes(run_example, *arguments, "--device", "cpu"),
        step_count=2,
    )


def test_link_prediction(two_processes, files, tmp_path):  # noqa: F811
    arguments = "link_prediction", "train", "--graph", files[0], "--output", tmp_path / "model.safetensors"
    arguments += "--model", "nbfnet", "--steps", 2, "--batch-size", 3, "--backend", "torch", "--device", "cpu"
    assert_same_run(run_example(*arguments), two_processes(run_example, *arguments), step_count=2)


def test_molecules_with_missing_labels_and_a_resumed_run(two_processes, tmp_path):
    pytest.importorskip("rdkit")
    rows = (f"{smiles},{len(smiles)},{'' if index % 3 else index}" for index, smiles in enumerate(SMILES))
    (tmp_path / "data.csv").write_text("\n".join(["smiles,length,place", *rows]), encoding="utf-8")
    (tmp_path / "spec.yaml").write_text(
        "group: S_n\n"
        "inputs: {x: {axes: [n], categories: 192}, edges: {axes: [n, n], sparse: true, categories: 5}}\n"
        "layers: [{embedding: 4}, {pool: sum}, {mlp: {channels: 1, hidden: 3}}]\n",
        encoding="utf-8",
    )

    def create_arguments(output_directory, *extra_options):
        options = "--target", "length", "--target", "place", "--model", tmp_path / "spec.yaml"
        options += "--batch-size", 7, "--backend", "torch", "--device", "cpu"
        return (
            "molecules",
            "train",
            tmp_path / "data.csv",
            tmp_path / output_directory,
            *options,
            *extra_options,
        )

    for extra_options in (("--epochs", 1), ("--epochs", 2, "--resume")):
        assert_same_run(
            run_example(*create_arguments("alone", *extra_options)),
            two_processes(run_example, *create_arguments("together", *extra_options)),
            step_count=2,
        )
    assert (
        "after epoch 1 "
        in two_processes(run_example, *create_arguments("short", "--cpu-minutes", 1e-9))[0][0]
    )


@pytest.mark.long
def test_the_examples_on_one_graph(two_processes, tmp_path):
    nodes, edges, checkpoint_path = (
        tmp_path / "nodes.csv",
        tmp_path / "edges.csv",
        tmp_path / "model.safetensors",
    )
    rows = [f"n{index},{index * 7 % 11}.5,{index % 5}.25,{'ab'[index % 2]}" for index in range(30)]
    nodes.write_text("\n".join(["id,size,age,label", *rows]), encoding="utf-8")
    links = [f"n{index},n{(index * step + 1) % 30}" for index in range(30) for step in (1, 7)]
    edges.write_text("\n".join(["source,target", *links]), encoding="utf-8")
    for command, step_count in [
        (("any_features", "train", nodes, edges, checkpoint_path, "--steps", 2), 2),
        (("link_pretraining", "pretrain", nodes, edges, checkpoint_path, "--link-steps", 1), 1),
        (
            (
                "link_pretraining",
                "adapt",
                nodes,
                edges,
                checkpoint_path,
                tmp_path / "head.safetensors",
                "--steps",
                2,
            ),
            2,
        ),
        (
            (
                "zero_shot_nodes",
                nodes,
                edges,
                nodes,
                edges,
                "--epochs",
                1,
                "--seeds",
                1,
                "--save",
                checkpoint_path,
            ),
            3,
        ),
    ]:
        arguments = *command, "--backend", "torch", "--device", "cpu"
        assert_same_run(run_example(*arguments), two_processes(run_example, *arguments), step_count)


@pytest.mark.long
def test_shortest_paths(two_processes):
    arguments = "shortest_paths", "--iterations", 2
    assert_same_run(run_example(*arguments), two_processes(run_example, *arguments), step_count=2)


@pytest.mark.long
def test_torchrun(three_families):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [importlib.import_module("graph_classification").__file__, *three_families, "--device", "cpu"]
    process = subprocess.run(
        [*launcher, *script, "--folds", "2", "--epochs", "60"],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    (score,) = re.findall(r"Test accuracy over 2 folds: ([\d.]+)%", process.stdout)
    assert float(score) > 85
