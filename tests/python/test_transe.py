import bz2
import gzip
import lzma
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

import transe  # noqa: E402
from text_file import InputFileError  # noqa: E402
from triples import read_splits  # noqa: E402

TSV_TEXT = "New York\tis in\t007\n007\tis in\tZoë, Jr.\nNA\tknows\tNew York\n"
TRIPLES = [("New York", "is in", "007"), ("007", "is in", "Zoë, Jr."), ("NA", "knows", "New York")]
SHORT_RUN_OPTIONS = ["--dim", "8", "--epochs", "2", "--batch", "64"]


def write_triples(path, triples):
    path.write_text("".join("\t".join(triple) + "\n" for triple in triples), encoding="utf-8")
    return str(path)


def parse_metrics(output):
    return [float(x) for x in re.search(r"test: MRR (\S+)  Hits@10 (\S+)", output).groups()]


def run_script(arguments, rank_count=None):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(rank_count)]
    command = [*(mpirun if rank_count else []), sys.executable, EXAMPLES / "transe.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def assert_same_vectors(path, other_path):
    with np.load(path) as first, np.load(other_path) as second:
        for name in ("entities", "relations", "inverse_relations"):
            assert np.abs(first[name]).max() > 0.1
            np.testing.assert_allclose(first[name], second[name], atol=1e-3)


@pytest.fixture(autouse=True)
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def grid(tmp_path):
    """Options for a graph of the cells of a grid, whose relations are moves."""
    moves = {"east": (1, 0), "north": (0, 1), "diagonal": (1, 1), "knight": (2, 1)}
    triples = [
        (f"{x} {y}", name, f"{x + right} {y + up}")
        for name, (right, up) in moves.items()
        for x in range(12 - right)
        for y in range(12 - up)
    ]
    random.Random(0).shuffle(triples)
    train, test = (
        write_triples(tmp_path / "train", triples[40:]),
        write_triples(tmp_path / "test", triples[:40]),
    )
    return ["--train", train, "--test", test]


def test_training_reaches_high_mrr_on_grid_graph(grid, capsys):
    transe.main([*grid, "--dim", "32", "--epochs", "40", "--batch", "64"])
    mrr, hits = parse_metrics(capsys.readouterr().out)
    assert mrr > 0.8 and hits > 0.95  # Chance gives 0.04 and 0.07.


def test_training_learns_same_vectors_with_both_backends(grid, tmp_path):
    for backend in ("gradshard", "torch"):
        transe.main(
            [*grid, *SHORT_RUN_OPTIONS, "--backend", backend, f"--output={tmp_path / backend}.npz"]
        )
    assert_same_vectors(tmp_path / "gradshard.npz", tmp_path / "torch.npz")


def test_two_ranks_match_one_rank_when_worker_batch_is_empty(grid, tmp_path, capsys):
    options = [
        *grid,
        *SHORT_RUN_OPTIONS,
        "--batch",
        "101",
    ]  # Of 910 queries, the last batch has one.
    transe.main([*options, "--output", str(tmp_path / "one.npz")])
    result = run_script([*options, "--output", tmp_path / "two.npz"], rank_count=2)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("test:") == 1
    assert parse_metrics(result.stdout) == pytest.approx(
        parse_metrics(capsys.readouterr().out), abs=0.02
    )
    assert_same_vectors(tmp_path / "one.npz", tmp_path / "two.npz")


def test_ranking_filters_known_answers_and_averages_ties():
    # On a line: a at 0, b at 1, c and d at 2, e at 4. The relation adds 1, and its inverse -1.
    weights = transe.Weights(torch.tensor([[0.0], [1], [2], [2], [4]]), torch.tensor([[1.0], [-1]]))
    train, test = [("a", "r", "b"), ("c", "r", "d"), ("e", "r", "e")], [("a", "r", "c")]
    vocabulary = transe.Vocabulary(train)
    known = transe.group_answers(vocabulary.encode_queries(train + test))
    # Both guesses are at 1, where b is, and a, c and d tie behind it. Only as a tail is b known.
    assert transe.compute_filtered_ranks(
        weights, vocabulary.encode_queries(test), known
    ).tolist() == [2, 3]

    weights.entities.zero_()
    assert transe.compute_filtered_ranks(
        weights, vocabulary.encode_queries(test), known
    ).tolist() == [2.5, 3]


def test_summary_counts_unranked_triples_as_misses():
    summary = transe.format_metrics(torch.tensor([1, 2, 10, 10.5]), triple_count=4)
    assert summary.startswith("MRR 0.2119  Hits@10 0.3750  (4 triples, of which 2 have")


def test_evaluation_filters_by_all_splits_and_counts_unseen_names_as_misses(tmp_path, capsys):
    splits = {
        "train": [("a", "r", "a"), ("b", "r", "b")],
        "valid": [("b", "r", "a")],
        "test": [("a", "r", "b"), ("a", "r", "new"), ("new", "r", "a"), ("a", "new", "b")],
    }
    transe.main(
        [f"--{name}={write_triples(tmp_path / name, rows)}" for name, rows in splits.items()]
    )
    valid, test = capsys.readouterr().out.splitlines()
    assert valid.startswith("valid: MRR 1.0000  Hits@10 1.0000  (1 triples, of which 0 ")
    assert test.startswith("test: MRR 0.2500  Hits@10 0.2500  (4 triples, of which 3 ")


def test_output_stores_names_as_strings(tmp_path):
    train, output = write_triples(tmp_path / "train", TRIPLES), tmp_path / "vectors.npz"
    transe.main(["--train", train, "--output", str(output), *SHORT_RUN_OPTIONS])
    with np.load(output) as saved:
        assert saved["entity_names"].tolist() == ["007", "NA", "New York", "Zoë, Jr."]
        assert saved["relation_names"].tolist() == ["is in", "knows"]
        assert saved["entities"].shape == (4, 8)
        assert saved["relations"].shape == saved["inverse_relations"].shape == (2, 8)


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [
        (TSV_TEXT, "\t"),
        ("\ufeff" + TSV_TEXT.replace("NA", "\ufeffNA"), "\t"),
        (TSV_TEXT.replace("\n", "\r\n"), "\t"),
        (TSV_TEXT.replace("\n", "\r"), "\t"),
        (TSV_TEXT.rstrip(), "\t"),
        ("\n" + TSV_TEXT.replace("\n", "\n \n\t\t\n"), "\t"),
        (TSV_TEXT.replace("\t", " \t ").replace("\n", "\t\n"), "\t"),
        ("Head\tRelation\tTail\n" + TSV_TEXT, "\t"),
        ("subject\tpredicate\tobject\n" + TSV_TEXT, "\t"),
        (TSV_TEXT.replace("Zoë, Jr.", '"Zoë, Jr."').replace("\t", ","), ","),
        (TSV_TEXT.replace("Zoë, Jr.", '"Zoë, Jr."').replace("\t", ","), None),
        (TSV_TEXT.replace("\t", ";"), ";"),
        (TSV_TEXT.replace("\t", ";"), None),
        (TSV_TEXT.replace("ë", "e\u0308").replace("York", "Yo\u00adrk", 1), None),
        (TSV_TEXT.replace(" ", "\u00a0", 2), None),
        ("h\tr\tt\n" + TSV_TEXT, None),
    ],
)
def test_read_splits_accepts_common_file_variants(tmp_path, text, delimiter):
    (tmp_path / "train").write_bytes(text.encode())
    assert read_splits([tmp_path / "train"], delimiter) == [TRIPLES]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tr\tb\n\na\tr\n", "line 3: expected head, relation and tail, but found 2"),
        (b"a\tr\tb\t0.5\n", "line 1: .* found 4"),
        (b"a,r,b\n", "line 1: .* found 1 .*--delimiter"),
        (b"a\tr\tb\r\na\t\tb\r\n", "line 2: the relation is empty"),
        (b'a\tr\t"b\na\tr\tc"\n', "line 1: bad quoting"),
        (b"a\tr\tb\n\xe9\tr\tb\n", "line 2: not UTF-8"),
        ("a\tr\tb\n".encode("utf-16"), "line 1: not UTF-8"),
        ("a\tr\tb\n".encode("utf-16-le"), "line 1: the head has a control character"),
        (b"from\tto\tkind\na\tb\tr\nb\tc\tr\n", "line 1: .* looks like a header"),
        (b"head\trelation\ttail\n\n", "has no triples"),
    ],
)
def test_read_splits_reports_line_number_of_invalid_line(tmp_path, content, message):
    (tmp_path / "train").write_bytes(content)
    with pytest.raises(InputFileError, match=f"train(, |: ){message}"):
        read_splits([tmp_path / "train"], "\t")


CITY_TRIPLES = [(f"city{i}", ("near", "twin")[i % 2], f"city{i * 7 % 20}") for i in range(20)]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (None, "h t r"),
        (None, "r h t"),
        (None, "i h r t"),
        (None, "i h t r"),
        (("Tail", "Relation", "Head"), "t r h"),
        (("", "source_id", "target_id", "relation"), "i h t r"),
        (("predicate", "object", "id", "subject", ""), "r t i h"),
    ],
)
def test_read_splits_identifies_columns(tmp_path, header, columns):
    splits = {"train": CITY_TRIPLES, "test": [("city1", "near", "city2")]}
    for name, triples in splits.items():
        rows = [dict(zip("ihrt", (str(i), *row), strict=True)) for i, row in enumerate(triples)]
        lines = [[row[column] for column in columns.split()] for row in rows]
        write_triples(tmp_path / name, [header, *lines] if header else lines)
    assert read_splits([tmp_path / name for name in splits]) == list(splits.values())


def test_read_splits_identifies_columns_of_each_file(tmp_path):
    write_triples(tmp_path / "train", CITY_TRIPLES)
    write_triples(tmp_path / "test", [("city1", "city2", "near")])
    splits = read_splits([tmp_path / "train", tmp_path / "test"])
    assert splits == [CITY_TRIPLES, [("city1", "near", "city2")]]


@pytest.mark.parametrize("prefixes", [("user", "item", "rating"), ("", "", "")])
def test_main_requires_columns_option_when_order_is_ambiguous(tmp_path, prefixes):
    head, tail, relation = prefixes
    rows = [(f"{head}{i % 30}", f"{tail}{i * 7 % 31}", f"{relation}{i % 2}") for i in range(60)]
    output = tmp_path / "vectors.npz"
    options = ["--train", write_triples(tmp_path / "train", rows), f"--output={output}"]
    with pytest.raises(SystemExit, match="column order is ambiguous"):
        transe.main(options)
    transe.main([*options, *SHORT_RUN_OPTIONS, "--columns=head,tail,relation"])
    with np.load(output) as saved:
        assert saved["relation_names"].tolist() == [f"{relation}0", f"{relation}1"]


def test_read_splits_rejects_numeric_ids_when_second_column_resembles_first(tmp_path):
    write_triples(tmp_path / "train", [(str(i), str(i * 7 % 20), str(i % 9)) for i in range(20)])
    with pytest.raises(InputFileError, match="column order is ambiguous"):
        read_splits([tmp_path / "train"])


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_read_splits_decompresses_file_and_rejects_truncation(tmp_path, module):
    path, compressed = tmp_path / "train", module.compress(TSV_TEXT.encode())
    path.write_bytes(compressed)
    assert read_splits([path]) == [TRIPLES]
    path.write_bytes(compressed[:-9])
    with pytest.raises(InputFileError, match="train: Compressed .* ended before"):
        read_splits([path])


def test_read_splits_extracts_zip_archive_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "train", "w") as archive:
        archive.writestr("train.txt", TSV_TEXT)
        archive.writestr("__MACOSX/._train.txt", "metadata")
    assert read_splits([tmp_path / "train"]) == [TRIPLES]
    with zipfile.ZipFile(tmp_path / "train", "a") as archive:
        archive.writestr("test.txt", TSV_TEXT)
    with pytest.raises(InputFileError, match="expected an archive of one file"):
        read_splits([tmp_path / "train"])


def test_read_splits_detects_header_when_every_file_has_it(tmp_path):
    for name in ("train", "test"):
        write_triples(tmp_path / name, [("from", "type", "to"), *TRIPLES])
    with pytest.raises(InputFileError, match="looks like a header"):
        read_splits([tmp_path / "train", tmp_path / "test"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dim=0", "--dim must be above 0"),
        ("--lr=nan", "--lr must be above 0"),
        ("--seed=-1", "--seed must be at least 0"),
        ("--delimiter=comma", "--delimiter must be a character"),
        ("--columns=head,tail", "--columns must name head, relation and tail"),
        ("--output=vectors.tsv", "ends in .npz"),
        ("--output=missing/vectors.npz", "writable directory"),
        ("--valid=missing", "missing: No such file"),
    ],
)
def test_main_exits_before_training_when_option_is_invalid(grid, capsys, option, message):
    with pytest.raises(SystemExit, match=message):
        transe.main([*grid, option])
    assert "epoch" not in capsys.readouterr().err


def test_script_prints_single_line_error_for_invalid_file(tmp_path):
    train = write_triples(tmp_path / "train", [*TRIPLES, ("a", "", "b")])
    result = run_script(["--train", train])
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"transe: {train}, line 4: the relation is empty: 'a\\t\\tb'\n"
