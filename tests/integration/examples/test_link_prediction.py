import pytest

CITIES = [f"São Paulo {index}" for index in range(12)]


@pytest.fixture
def run_script(import_example, capsys):
    def call(*arguments, backend="torch"):
        import_example("link_prediction").main(
            [*map(str, arguments), "--backend", backend, "--device", "cpu"]
        )
        return capsys.readouterr().out.splitlines()

    return call


@pytest.fixture
def files(tmp_path):
    """Cities in pairs, each of which trade both ways. The queries are the missing direction of two pairs."""
    lines = [f"{city}\ttrades with\t{CITIES[index ^ 1]}\n" for index, city in enumerate(CITIES)]
    (tmp_path / "graph.tsv").write_text("".join(lines[1:-1]), encoding="utf-8")
    (tmp_path / "queries.tsv").write_text(lines[0] + lines[-1], encoding="utf-8")
    return tmp_path / "graph.tsv", tmp_path / "queries.tsv"


@pytest.mark.parametrize("model", ["ultra", "isdea", "nbfnet"])
def test_a_trained_model_finds_the_missing_triples(run_script, files, tmp_path, model):
    graph, queries = files
    path = tmp_path / "model.safetensors"
    assert run_script("train", "--graph", graph, "--model", model, "--output", path, "--steps", 40) == [
        f"Saved {path} after 40 steps"
    ]
    common_arguments = ("--graph", graph, "--checkpoint", path)
    assert run_script("evaluate", *common_arguments, "--queries", queries)[-1] == "MRR 1.0000 Hits@10 1.0000"
    (best,) = run_script(
        "predict", *common_arguments, "--head", CITIES[0], "--relation", "trades with", "--top", 1
    )
    assert best.split("\t")[1] == CITIES[1]
    (worst,) = run_script("query", *common_arguments, f'not "trades with"("{CITIES[0]}")', "--top", 12)[-1:]
    assert worst.split("\t")[1] == CITIES[1]


def test_filtered_triples_are_excluded_from_ranking(run_script, files, tmp_path):
    graph, queries = files
    filter_path = tmp_path / "further.tsv"
    lines = (f"{a}\ttrades with\t{b}\n" for a in [*CITIES, "elsewhere"] for b in CITIES)
    filter_path.write_text("".join(lines), encoding="utf-8")
    common_arguments = ("evaluate", "--heuristic", "degree", "--graph", graph, "--queries", queries)
    assert run_script(*common_arguments)[-1] == "MRR 0.0833 Hits@10 0.0000"
    assert run_script(*common_arguments, "--filter", filter_path)[-1] == "MRR 1.0000 Hits@10 1.0000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate --heuristic degree --graph GRAPH --queries missing.txt", "missing.txt: No such file"),
        ("evaluate --checkpoint GRAPH --graph GRAPH --queries GRAPH", "not a safetensors file"),
        ("train --graph GRAPH --output GRAPH", "would overwrite"),
        ("train --graph GRAPH --output missing/model", "directory that exists"),
        ("query --checkpoint GRAPH --graph GRAPH r(a", "bad query"),
    ],
)
def test_invalid_arguments_exit_with_a_message(run_script, files, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run_script(*(files[0] if word == "GRAPH" else word for word in arguments.split()))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "mrr", "hits"), [("fb237_v1_ind", 0.4863, 0.6569), ("WN18RR_v1_ind", 0.5929, 0.7788)]
)
def test_the_authors_checkpoint_reproduces_their_results(run_script, shared, name, mrr, hits):
    data, checkpoint = shared / "data/grail" / name, shared / "reference/ultra_3g.pth"
    common_arguments = ("--graph", data / "train.txt", "--queries", data / "valid.txt", data / "test.txt")
    words = run_script("evaluate", "--checkpoint", checkpoint, *common_arguments, backend="numba")[-1].split()
    assert words[::2] == ["MRR", "Hits@10"]
    assert list(map(float, words[1::2])) == pytest.approx([mrr, hits], abs=0.002)
