import gzip
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

import two_tower  # noqa: E402
from interactions import Interactions, generate_ratings  # noqa: E402
from movielens import FLAG_GENRES, Movie, RatingData, read_movielens  # noqa: E402
from text_file import InputFileError  # noqa: E402

SHORT_RUN_OPTIONS = ["--synthetic", "--dim", "16", "--batch", "256", "--negatives", "32"]
RATINGS = [("1", "10", 300), ("1", "20", 100), ("2", "10", 200)]
MOVIES = {
    "10": Movie("Misérables, Les (1995)", ["Drama", "Musical"]),
    "20": Movie("Heat: The Movie (1995)", ["Action"]),
}


def format_ratings(template):
    return "".join(template.format(*rating) + "\n" for rating in RATINGS)


def format_flags(genres):
    return "|".join(str(int(genre in genres)) for genre in FLAG_GENRES)


CSV_MOVIES = (
    'movieId,title,genres\r\n10,"Misérables, Les (1995)",Drama|Musical\r\n'
    "20,Heat: The Movie (1995),Action\r\n"
)
DAT_MOVIES = "".join(f"{i}::{m.title}::{'|'.join(m.genres)}\n" for i, m in MOVIES.items())
RELEASES = {
    "100k": {
        "u.data": format_ratings("{}\t{}\t4\t{}"),
        "u.item": "".join(
            f"{i}|{m.title}|01-Jan-1995|||{format_flags(m.genres)}\n" for i, m in MOVIES.items()
        ).encode("latin-1"),
        "u.user": "1|25|F|7|02139\n2|50|M|0|V3N4P\n",
    },
    "1m": {
        "ratings.dat": format_ratings("{}::{}::4::{}"),
        "movies.dat": DAT_MOVIES.encode("latin-1"),
        "users.dat": "1::F::25::7::02139\n2::M::50::0::V3N4P\n",
    },
    "10m": {"ratings.dat": format_ratings("{}::{}::4.5::{}"), "movies.dat": DAT_MOVIES},
    "csv": {
        "ratings.csv": "userId,movieId,rating,timestamp\n" + format_ratings("{},{},4.5,{}"),
        "movies.csv": CSV_MOVIES,
    },
    "resaved": {
        "Ratings.csv.gz": gzip.compress(
            '\ufeff"Timestamp";Movie ID;user_id;rating\r\n1970-01-01 00:05:00;10;1;4,5\r\n;;;\r\n'
            "100; 20 ;1;3\r\n200.0;10;2;1;".encode()
        ),
        "movies.csv": CSV_MOVIES,
        "users.csv": "zip,age,gender,occupation,userId\n02139,25,F,7,1\nV3N4P,50,M,0,2\n",
    },
}


def write_files(directory, files):
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def create_interactions(ratings):
    users, items, timestamps = zip(*ratings, strict=True)
    (user_ids, user_indices), (item_ids, item_indices) = (
        np.unique(ids, return_inverse=True) for ids in (users, items)
    )
    arrays = user_indices, item_indices, np.array(timestamps)
    return Interactions(RatingData(user_ids.tolist(), item_ids.tolist(), *arrays, {}, {}))


def parse_hit_rates(output):
    return dict(re.findall(r"(\S+) +HR@10 (\S+)  NDCG@10", output))


@pytest.fixture(autouse=True)
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("release", RELEASES)
def test_read_movielens_reads_directory_archive_and_ratings_file(tmp_path, release):
    directory = write_files(tmp_path / "ml", RELEASES[release])
    archive = shutil.make_archive(tmp_path / "ml", "zip", tmp_path, "ml")
    for path in (directory, Path(archive), directory / next(iter(RELEASES[release]))):
        data = read_movielens(path)
        rows = zip(data.user_indices, data.item_indices, data.timestamps, strict=True)
        assert [(data.user_ids[u], data.item_ids[i], time) for u, i, time in rows] == RATINGS
        assert data.movies == MOVIES
        profile = {"user": "1", "age": "25", "gender": "F", "occupation": "7", "zip": "02139"}
        assert data.profiles.get("1") == (profile if len(RELEASES[release]) == 3 else None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has none of u.data, ratings.dat"),
        ({"u.data": "", "ratings.csv": ""}, "has several ratings files"),
        ({"u.data": "\n"}, "u.data: has no ratings"),
        ({"u.data": "1\t2\t3\t4\n1\t2\t3\n"}, "line 2: expected 4 fields"),
        ({"u.data": "1\t2\t881250949\t4\n"}, "line 1: rating must be a number from 0 to 10"),
        ({"u.data": "1\t2\t3\t8.81E+08\n"}, "line 1: timestamp must be"),
        ({"u.data": "1\t2\t3\t01/02/2024\n"}, "line 1: timestamp must be"),
        ({"u.data": "1\t\t3\t4\n"}, "line 1: the 'item' field is empty"),
        ({"u.data": "1\t2\t3\t4\n".encode("utf-16")}, "line 1: not UTF-8"),
        ({"ratings.csv": "My export\n1,2,3,4\n"}, "remove any lines above the header"),
        ({"ratings.csv": "userId,movieId,rating\n"}, "must have one 'timestamp' column"),
        ({"u.data": "1\t2\t3\t4\n", "movies.dat": "7::A::B\n"}, "lacks 1 of the 1 item ids"),
        ({"u.data": "1\t2\t3\t4\n", "movies.dat": "2::A::B\n2::C::B\n"}, "line 2: item '2' has"),
        ({"u.data": "1\t2\t3\t4\n", "users.csv": "1,F,25\n"}, "must have one 'user' column"),
    ],
)
def test_read_movielens_rejects_invalid_files(tmp_path, files, message):
    with pytest.raises(InputFileError, match=message):
        read_movielens(write_files(tmp_path, files))


def test_interactions_hold_out_the_last_new_item_and_hide_it_from_the_history():
    ratings = [("a", "y", 2), ("a", "x", 1), ("a", "z", 3), ("a", "x", 4), ("b", "y", 1)]
    data = create_interactions(ratings)
    assert data.items.tolist() == [0, 1, 2, 1]
    assert (data.test_positions.tolist(), data.training_positions.tolist()) == ([2], [0, 1, 3])
    history = data.get_user_features(torch.tensor([0, 1]), torch.tensor([2, 3]))["history"]
    x_key, y_key, _ = data.get_item_features(torch.arange(3))["item"].tolist()
    assert history[:, :3].tolist() == [[y_key, x_key, 0], [0, 0, 0]]


def test_interactions_do_not_depend_on_the_order_of_ratings_with_equal_timestamps():
    ratings = [(user, item, 0) for user in "abc" for item in "vwxyz"]
    digests = [create_interactions(rows).compute_digest() for rows in (ratings, ratings[::-1])]
    assert digests[0] == digests[1]


def test_compute_metrics_excludes_earlier_items_and_averages_over_ties():
    other_ratings = [(f"user of {item}", item, 0) for item in "cdefghijklmnopqrstu"]
    data = create_interactions([("a", "a", 1), ("a", "b", 2), *other_ratings])
    scores = -torch.arange(21.0)
    scores[[5, 6]] = 1
    assert two_tower.compute_metrics(lambda *_: scores[None], data) == (1, 1 / math.log2(4))
    gain_sum = sum(1 / math.log2(rank + 1) for rank in range(1, 11))
    metrics = two_tower.compute_metrics(lambda *_: torch.zeros(1, 21), data)
    assert metrics == pytest.approx((10 / 20, gain_sum / 20))


def test_main_beats_popularity_and_resumes_exactly(tmp_path, capsys):
    def run_main(*arguments):
        two_tower.main([*SHORT_RUN_OPTIONS, "--recommend", "u0", *arguments])
        return capsys.readouterr()

    expected = run_main("--epochs", "4").out
    hit_rates = parse_hit_rates(expected)
    assert float(hit_rates["two-tower"]) > 0.4 > 0.2 > float(hit_rates["popularity"])
    preferred_genre = FLAG_GENRES[1 + int(generate_ratings().profiles["u0"]["occupation"])]
    assert f"  1. {preferred_genre} " in expected

    checkpoint_options = ["--checkpoints", str(tmp_path)]
    run_main("--epochs", "2", *checkpoint_options)
    output, progress = run_main("--epochs", "4", *checkpoint_options)
    assert output == expected
    assert "resumed from step 22" in progress and "44/44" in progress
    with pytest.raises(SystemExit, match="was trained with --seed 1, not 2"):
        run_main("--seed", "2", *checkpoint_options)


def test_main_rejects_unknown_user_before_training():
    with pytest.raises(SystemExit, match="--recommend must be a user id such as 'u0', not '7'"):
        two_tower.main(["--synthetic", "--recommend", "7"])


def test_checkpoint_of_two_torchrun_workers_gives_the_same_results_in_one_process(tmp_path, capsys):
    arguments = [*SHORT_RUN_OPTIONS, "--epochs", "4", "--checkpoints", str(tmp_path)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", EXAMPLES / "two_tower.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert float(parse_hit_rates(result.stdout)["two-tower"]) > 0.4
    two_tower.main(arguments)
    assert result.stdout.endswith(capsys.readouterr().out)
