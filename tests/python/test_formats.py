"""Compatibility with checkpoints of earlier releases."""

from pathlib import Path

import gradshard as gs
import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEYS = np.arange(40)


def make_tables(cluster):
    hashed = gs.Hashed(admit_after=2, evict_after=5)
    return [
        cluster.table("halves", rows=40, dim=3, optimizer=gs.Adam(0.1), dtype="float16"),
        cluster.table("wire", rows=40, dim=2, dtype="bfloat16", wire="bfloat16"),
        cluster.table("hashed", dim=3, optimizer=gs.RowwiseAdagrad(0.1), hashed=hashed),
    ]


def train_steps(cluster, tables, steps):
    for step in steps:
        for table in tables:
            found = table.find(np.arange(step, step + 12) ** 2 % 37)
            table.push(found, found.values + 1)
        cluster.step()


def test_load_resumes_exactly_from_version_2_checkpoint(cluster):
    """Two shards saved it after `train_steps` for steps 0 to 3. Never regenerate it."""
    expected = make_tables(cluster)
    train_steps(cluster, expected, range(12))
    with gs.Cluster.local() as resumed:
        resumed.load(FIXTURES / "checkpoint-v2")
        tables = make_tables(resumed)
        train_steps(resumed, tables, range(4, 12))
        for table, expected_table in zip(tables, expected, strict=True):
            np.testing.assert_array_equal(table.lookup(KEYS), expected_table.lookup(KEYS))


def test_load_returns_dense_state_of_version_3_checkpoint(cluster):
    """Never regenerate it."""
    loaded = cluster.load(FIXTURES / "checkpoint-v3")
    assert loaded.dense_state == bytes(range(256))
    assert loaded.blobs == [b"blob"]
    assert cluster.find_table("items").lookup([0, 1]).tolist() == [[1, 2], [3, 4]]
