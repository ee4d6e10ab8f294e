"""Tables, steps and checkpoints in one process, and as clients of a service."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gradshard as gs
import numpy as np
import pytest


def test_step_merges_duplicate_rows_before_update(cluster):
    items = cluster.table("items", rows=1000, dim=1, optimizer=gs.Adagrad(lr=1), init=gs.Zeros())
    items.push(gs.SelectedRows([1, 1], [[3], [4]], height=1000))
    assert cluster.step() == gs.StepReport(step=1)
    assert items.lookup([1, 2]).tolist() == [[-1], [0]]
    assert (items.name, items.rows, items.dim, items.optimizer.lr) == ("items", 1000, 1, 1)


def test_push_and_sparse_mask_accept_sparse_tensors(cluster, make_sgd_table):
    items = make_sgd_table(rows=3)
    coo = gs.CooTensor([[0, 2], [1, 0]], [1.0, 2.0], (3, 2))
    for gradient in (coo, coo.to_layout("csr"), coo.to_selected_rows()):
        items.push(gradient)
    cluster.step()
    assert items.sparse_mask(coo) == coo * -3
    assert items.sparse_mask_async(coo.to_layout("csc")).wait().values.tolist() == [-6, -3]


def test_find_and_step_accept_multiple_tables(cluster, make_sgd_table):
    users, items = make_sgd_table("users", dim=1), make_sgd_table("items")
    found = cluster.find_async([(users, [1, 1]), (items, [2])]).wait()
    assert [rows.shape for rows in found] == [(2, 1), (1, 2)]
    cluster.push(found, [np.ones((2, 1), "f"), np.ones((1, 2), "f")])
    assert cluster.step_async(found, [[[1], [1]], [[0, 1]]], raise_flag=True).wait().is_flag_raised
    assert [rows.tolist() for rows in cluster.find([(users, [1]), (items, [2])])] == [
        [[-4]],
        [[-1, -2]],
    ]
    assert [table.name for table in cluster.tables] == ["users", "items"]


def test_pool_returns_same_rows_with_and_without_plan(cluster, make_sgd_table):
    items = make_sgd_table(rows=2, dim=1)
    items.assign_all([[2], [4]])
    bags = gs.RaggedTensor([[], [0, 1], []])
    assert items.pool(bags, mode="mean").values.tolist() == [[0], [3], [0]]
    table_bags = [items.bags(bags, weights=[1, 10], weights_need_gradient=True)]
    for found in (cluster.pool(table_bags), cluster.pool(cluster.plan(table_bags))):
        assert found.values.tolist() == [[0], [42], [0]]
        assert cluster.gradient_of_weights(found, 0, [[1], [3], [1]]).tolist() == [6, 12]


def test_load_resumes_training_bitwise_identically(cluster, tmp_path):
    def train_step(table):
        table.cluster.step(table.find([1, 2, 1]), np.float32([[1], [2], [4]]))
        return table.lookup([1, 2, 3])

    items = cluster.table("items", rows=5, dim=1, optimizer=gs.Adam(lr=0.1))
    train_step(items)
    cluster.save(str(tmp_path / "one"))
    directory = cluster.save_next(tmp_path / "series", keep=2, blob=b"\0\xff")
    expected = train_step(items)
    with gs.Cluster.local() as other:
        assert other.load_newest(tmp_path / "none") is None
        loaded = other.load_newest(tmp_path / "series")
        assert (loaded.folder, loaded.step, loaded.blobs) == (directory, 1, [b"\0\xff"])
        assert np.array_equal(train_step(other.find_table("items")), expected)
        other.load(tmp_path / "one")
        assert np.array_equal(train_step(other.find_table("items")), expected)


def test_errors_derive_from_builtin_type_and_gradshard_error(cluster, make_sgd_table, tmp_path):
    for builtin_type, text, call in [
        (ValueError, "no table 'x'", lambda: cluster.find_table("x")),
        (ValueError, "'sum' or 'mean', not 'max'", lambda: cluster.step(reduction="max")),
        (ValueError, "not 'tpu'", lambda: make_sgd_table(device="tpu")),
        (ValueError, "timeout", lambda: gs.Cluster.connect(["a:1"], timeout=float("inf"))),
        (OSError, "absent", lambda: cluster.load(tmp_path / "absent")),
        (OSError, "absent", lambda: cluster.load(os.fsencode(tmp_path) + b"/absent\xff")),
        (MemoryError, "bytes", lambda: make_sgd_table(rows=2**43, dim=1024)),
        (RuntimeError, "cuda|CUDA|GPU", lambda: make_sgd_table(device="cuda:99")),
    ]:
        with pytest.raises(builtin_type, match=text) as raised:
            call()
        assert isinstance(raised.value, gs.Error)


def test_calls_raise_when_cluster_is_closed(cluster, make_sgd_table):
    items = make_sgd_table()
    ticket = items.find_async([1])
    cluster.close()
    for call in (cluster.step, ticket.wait, lambda: items.lookup([1])):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_step_loses_no_update_with_concurrent_threads(cluster, make_sgd_table):
    items = make_sgd_table(dim=64)
    ones = np.ones((100, 64), np.float32)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: cluster.step(items.find([3] * 100), ones), range(2000)))
    assert items.lookup(3)[0] == -200_000


def test_lookup_raises_in_forked_child_and_parent_stays_connected(service, run_python):
    output = run_python(f"""
        import os, sys
        items = gs.Cluster.connect({service}).table("items", rows=5, dim=1)
        if os.fork() == 0:
            try:
                items.lookup([1])
            except ValueError as error:
                sys.exit(str(error))
        os.wait()
        print(items.cluster.step())
    """)
    assert "forked" in output and "step=1" in output


def test_exit_of_forked_child_does_not_end_parent_job(service, run_python):
    run_python(f"""
        import os, sys
        with gs.Cluster.connect({service}) as cluster:
            cluster.step()
            if os.fork() == 0:
                sys.exit()
            assert os.wait()[1] == 0
            assert cluster.step().step == 2
    """)


@pytest.mark.parametrize("exit_status, expected_step_count", [(0, 0), (1, 1)])
def test_unnamed_job_ends_only_if_exit_status_is_zero(
    service, run_python, exit_status, expected_step_count
):
    source = f"""
        import sys
        def main():
            cluster = gs.Cluster.connect({service})
            cluster.step()
            sys.exit({exit_status})
        main()
    """
    run_python(source, expect_failure=exit_status != 0)
    with gs.Cluster.connect(service) as cluster:
        assert cluster.steps == expected_step_count


def test_close_raises_error_of_dropped_ticket(cluster, make_sgd_table):
    make_sgd_table().find_async([10])
    with pytest.raises(ValueError, match="id 10"):
        cluster.close()
    with pytest.raises(ValueError, match="closed"):
        cluster.step()


def test_interpreter_exit_logs_error_of_dropped_ticket(service, run_python):
    output = run_python(f"""
        clusters = gs.Cluster.local(), gs.Cluster.connect({service})
        for cluster in clusters:
            cluster.table("items", rows=5, dim=1).find_async([5])
    """)
    assert output.count("never waited for failed: table 'items': id 5") == 2


def test_step_releases_gil_while_waiting_for_another_worker(service):
    def run_worker(worker):
        with gs.Cluster.connect(service, worker=worker, workers=2, timeout=60) as cluster:
            items = cluster.table("items", rows=5, dim=1, optimizer=gs.Sgd(1), init=gs.Zeros())
            time.sleep(0.3 * worker)
            cluster.step(items.find([1]), [[2 + 4 * worker]], reduction="mean")
            return items.lookup(1).item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run_worker, range(2))) == [-4, -4]


def test_step_raises_keyboard_interrupt_on_sigint(service):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with gs.Cluster.connect(service, workers=2, timeout=60) as cluster:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            cluster.step()
        with pytest.raises(ConnectionError, match="interrupted"):
            cluster.step()


def test_step_runs_signal_handlers_but_rejects_reentrant_calls(service):
    def handle_signal(*_):
        with pytest.raises(ValueError, match="signal handler") as raised:
            cluster.step()
        errors.append(raised)

    errors = []
    previous_handler = signal.signal(signal.SIGUSR1, handle_signal)
    with gs.Cluster.connect(service, workers=2, timeout=3) as cluster:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(gs.PeerError, match="worker 1"):
            cluster.step()
    signal.signal(signal.SIGUSR1, previous_handler)
    assert len(errors) == 1


def test_local_cluster_loads_no_optional_library_without_torch(run_python):
    output = run_python("""
        import sys
        sys.modules["torch"] = None
        cluster = gs.Cluster.local()
        items = cluster.table("items", rows=5, dim=1, optimizer=gs.Sgd(1), init=gs.Zeros())
        cluster.step(items.find([1]), [[2]])
        print(items.lookup([1]), gs.RaggedTensor([[1, 2]]).sum(), open("/proc/self/maps").read())
    """)
    assert output.startswith("[[-2.]] [3]")
    for library in ("libmpi", "libnccl", "libcusparse", "libtorch"):
        assert library not in output
