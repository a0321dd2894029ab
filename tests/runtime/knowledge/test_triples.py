import gzip

import pytest

from commutant.knowledge import KnowledgeError, KnowledgeGraph, Triple, read_triples

TRIPLES = [Triple("a", "likes", "b"), Triple("b", "knows", "c")]


def write_and_read_triples(tmp_path, content, name="facts.txt"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_triples(path)


@pytest.mark.parametrize(
    "content",
    [
        "a\tlikes\tb\nb\tknows\tc",
        "a likes  b \n b knows c\n",
        "\ufeffa\tlikes\tb\r\n\r\nb\tknows\tc\r\n",
        "a likes b\rb knows c\r",
        "a\tlikes\tb\t\t\n\t\t\nb \t knows\t\tc\n",
        "Head\tRelation\tTail\na\tlikes\tb\nb\tknows\tc\n",
        "source target type\na b likes\nb c knows\n",
        "src dst edge_type\na b likes\nb c knows\n",
        "Source Target Label\na b likes\nb c knows\n",
        "subject_id predicate object_id\na likes b\nb knows c\n",
        '"a"\t"likes"\t"b"\n"b"\t"knows"\t"c"\n',
    ],
)
def test_common_file_formats(tmp_path, content):
    assert write_and_read_triples(tmp_path, content) == TRIPLES


@pytest.mark.parametrize("separator", ",;")
def test_spreadsheets(tmp_path, separator):
    content = 'head|relation|tail\n"Paris| Texas"|is in|USA\n||\n'.replace("|", separator)
    assert write_and_read_triples(tmp_path, content, "facts.CSV") == [
        (f"Paris{separator} Texas", "is in", "USA")
    ]


@pytest.mark.parametrize("separator", "\t ")
@pytest.mark.parametrize(
    "name", ['"Heroes"', "#1", "(0,1)", "東京", "a\u00a0b", "a\u2028b\x85c", "nan", "it's;"]
)
def test_names_keep_every_character(tmp_path, separator, name):
    assert write_and_read_triples(tmp_path, separator.join([name, "r", name])) == [(name, "r", name)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("York r b\n\nNew York in USA\n", r"facts.txt, line 3: .* found 4 .*Use tabs"),
        ("My knowledge graph\na\tr\tb\n", r"facts.txt, line 1: .* by tabs, but found 1"),
        ("a\t\tb\n", r"facts.txt, line 1: .* found 2"),
        ("a r b\ncafé r b".encode("latin-1"), r"facts.txt, line 2: .*UTF-8"),
        ("a r b".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_parse_errors_name_the_line(tmp_path, content, message):
    with pytest.raises(KnowledgeError, match=message):
        write_and_read_triples(tmp_path, content)


def test_mentioned_names_have_indices_but_no_edges():
    graph = KnowledgeGraph.of(TRIPLES, [Triple("d", "hates", "a")])
    assert (list(graph.entities), list(graph.relations)) == (list("abcd"), ["likes", "knows", "hates"])
    assert graph.facts.tolist() == [[0, 0, 1], [1, 1, 2]]
    with pytest.raises(KnowledgeError, match=r"no relation 'like'\. Similar names: 'likes'"):
        graph.relations.number("like")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("source,destination,relation", "Ann,Bo,knows"),
        ("node1,node2,relation", "Ann,Bo,knows"),
        ("h,t,r", "Ann,Bo,knows"),
        (":START_ID,:END_ID,:TYPE", "Ann,Bo,knows"),
        ("source metaedge target", "Ann knows Bo"),
        (",head,relation,tail", "0,Ann,knows,Bo"),
        ("head;relation;tail;Remarks", "Ann;knows;Bo;met in 2020, in Oslo"),
        ("source\tsubject\tpredicate\tobject", "wiki\tAnn\tknows\tBo"),
        ("My knowledge graph\nhead relation tail", "Ann knows Bo"),
        ("Exported, by me, today\n\nhead;relation;tail", "Ann;knows;Bo\nhead;relation;tail"),
    ],
)
@pytest.mark.parametrize("name", ["facts.csv", "facts.txt"])
def test_header_selects_columns(tmp_path, header, row, name):
    assert write_and_read_triples(tmp_path, f"{header}\n{row}\n", name) == [("Ann", "knows", "Bo")]


@pytest.mark.parametrize(
    "content",
    [
        "drug,gene,interaction\nAnn,Bo,knows\n",
        "0,1,2\nAnn,knows,Bo\n",
        "person,relation,other\nAnn,is a,person\n",
        "h,r,t\nt,r,s\n",
    ],
)
def test_ambiguous_first_row_is_rejected(tmp_path, content):
    with pytest.raises(KnowledgeError, match=r"line 1: cannot tell whether .* head, relation, tail"):
        write_and_read_triples(tmp_path, content, "facts.csv")


def test_ambiguous_column_is_rejected(tmp_path):
    with pytest.raises(KnowledgeError, match="the relation may be the column 'Type' or 'Label'"):
        write_and_read_triples(tmp_path, "Source,Target,Type,Label\nAnn,Bo,Directed,knows\n", "facts.csv")


@pytest.mark.parametrize(
    "content", ["Q1 P2 Q3\nQ45 P6 Q7", "/m/0a /film/genre /m/0b\n/m/0c /tv/actor /m/0d", "a r b\ns r t"]
)
def test_first_row_that_resembles_the_others_is_data(tmp_path, content):
    assert write_and_read_triples(tmp_path, content) == [tuple(line.split()) for line in content.splitlines()]


def test_known_names_resolve_the_first_row(tmp_path):
    (tmp_path / "queries.txt").write_text("Ann knows Bo\nCy likes Di\n")
    assert read_triples(tmp_path / "queries.txt", {"Ann"}) == [("Ann", "knows", "Bo"), ("Cy", "likes", "Di")]


def test_gzipped_file_with_a_title(tmp_path):
    content = gzip.compress(b"Exported facts\n\na\tlikes\tb\nb\tknows\tc\n")
    assert write_and_read_triples(tmp_path, content, "facts.tsv.gz") == TRIPLES


@pytest.mark.parametrize("delimiter", " \t")
def test_n_triples(tmp_path, delimiter):
    expected = [("<x:a>", "<x:p>", "<x:b>"), ("_:n1", "<x:p#q>", r'"a \"b\" ."@en')]
    content = "# comment\n" + "".join(f"{delimiter.join(triple)} .\n" for triple in expected)
    assert write_and_read_triples(tmp_path, content) == expected
    with pytest.raises(KnowledgeError, match="line 4: expected the N-Triples statement"):
        write_and_read_triples(tmp_path, content + "<x:a> <x:p> <x:b> <x:graph> .\n")


def test_benchmark_files_are_headerless(shared):
    paths = [*shared.glob("data/grail/*/*.txt"), *shared.glob("data/nations/t*.txt")]
    assert paths
    for path in paths:
        assert read_triples(path) == [tuple(line.split()) for line in path.read_text().splitlines()]
