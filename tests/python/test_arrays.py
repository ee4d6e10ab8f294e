"""Array conversion to and from the engine."""

import gc
import pickle
import weakref

import gradshard as gs
import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

WEIGHTS = np.arange(20, dtype=np.float32).reshape(10, 2)


@pytest.fixture
def items(make_sgd_table):
    table = make_sgd_table()
    table.assign_all(WEIGHTS)
    return table


def test_lookup_returns_numpy_for_numpy_and_list_ids(items):
    for ids in ([3, 1], (3, 1), range(3, 0, -2), np.array([3, 1]), np.int32([3, 1])):
        rows = items.lookup(ids)
        assert type(rows) is np.ndarray and rows.tolist() == [[6, 7], [2, 3]]
    assert items.lookup(4).tolist() == items.lookup(np.int64(4)).tolist() == [8, 9]


def test_lookup_returns_torch_tensor_on_device_of_ids(items, device):
    rows = items.lookup(torch.tensor([[3], [1]], device=device))
    assert rows.device == device and rows.tolist() == [[[6, 7]], [[2, 3]]]


@pytest.mark.parametrize("empty_ids", [[], np.array([]), np.int32([]), torch.tensor([])])
def test_lookup_returns_no_rows_for_empty_ids(items, empty_ids):
    assert items.lookup(empty_ids).shape == (0, 2)


def test_selected_rows_shares_numpy_memory():
    rows, values = np.array([1, 2]), np.ones((2, 6), np.float32)[:, ::2]
    gradient = gs.SelectedRows(rows, values, 5)
    assert gradient.values.ctypes.data == values.ctypes.data
    assert gradient.values.strides == values.strides
    assert gradient.rows.ctypes.data == rows.ctypes.data


def test_selected_rows_and_found_share_torch_memory(items, device):
    values = torch.ones(3, 4, device=device)[1:].T
    gradient = gs.SelectedRows(torch.arange(4, device=device), values, 5)
    assert gradient.values.data_ptr() == values.data_ptr()
    assert gradient.values.stride() == values.stride()
    found = items.find(torch.tensor([1], device=device))
    assert found.values.data_ptr() == found[0].data_ptr()


def test_selected_rows_keeps_input_alive_until_destroyed():
    values = np.ones((2, 3), np.float32)
    weak_values = weakref.ref(values)
    gradient = gs.SelectedRows([1, 2], values, 5)
    del values
    assert weak_values() is not None
    del gradient
    assert weak_values() is None


def test_lookup_result_stays_valid_after_later_calls_and_cluster_destruction():
    table = gs.Cluster.local().table("items", rows=10, dim=2)
    table.assign_all(WEIGHTS)
    results = [table.lookup(ids) for ids in ([1], torch.tensor([2]))]
    for _ in range(10):
        table.lookup([9])
    del table
    gc.collect()
    assert [rows.tolist() for rows in results] == [[[2, 3]], [[4, 5]]]


def make_read_only(array):
    array.flags.writeable = False
    return array


def make_unaligned(array):
    return np.frombuffer(b"-" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "reversed": lambda a: a[::-1].copy()[::-1],
    "transposed": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "read-only": lambda a: make_read_only(a.copy()),
    "unaligned": make_unaligned,
    "torch sliced": lambda a: torch.tensor(a).repeat_interleave(2, -1)[..., ::2],
    "torch negated": lambda a: torch.tensor(-a)._neg_view(),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_step_matches_contiguous_result_for_any_layout(cluster, make_sgd_table, layout):
    table = make_sgd_table()
    found = table.find(layout(np.array([4, 1, 4])))
    cluster.step(found, layout(WEIGHTS[:3]))
    assert table.lookup([1, 4]).tolist() == [[-2, -3], [-4, -6]]


def test_step_counts_each_element_of_expanded_tensor(cluster, make_sgd_table, device):
    table = make_sgd_table(device=device)
    found = table.find(torch.tensor(3, device=device).expand(5))
    cluster.step(found, torch.ones((), device=device).expand(5, 2))
    assert table.lookup([3]).tolist() == [[-5, -5]]


def test_lookup_fills_and_returns_out(items):
    matrix = np.zeros((2, 4), np.float16)
    out = matrix[:, 1:3]
    assert items.lookup([1, 2], out=out) is out
    assert matrix.tolist() == [[0, 2, 3, 0], [0, 4, 5, 0]]


@pytest.mark.parametrize("layout", ["reversed", "big-endian", "read-only", "torch negated"])
def test_lookup_raises_when_out_is_not_writable_in_place(items, layout):
    with pytest.raises(ValueError, match="cannot write"):
        items.lookup([1, 2], out=LAYOUTS[layout](np.zeros((2, 2), np.float32)))


def test_lookup_raises_when_out_is_list(items):
    with pytest.raises(ValueError, match="cannot write"):
        items.lookup([1], out=[[0.0, 0.0]])


def test_lookup_accepts_half_precision_dtype_as_name_or_type(items):
    for dtype in ("float16", np.float16, np.dtype("f2"), torch.half):
        assert items.lookup([1], dtype=dtype).dtype == np.float16
    assert items.lookup(torch.tensor([1]), dtype="bfloat16").dtype == torch.bfloat16
    with pytest.raises(TypeError, match="NumPy has no bfloat16"):
        items.lookup([1], dtype="bfloat16")


def test_lookup_reinterprets_unsigned_keys_as_int64(make_sgd_table):
    table = make_sgd_table(rows=0, hashed=gs.Hashed())
    table.assign(np.uint64([2**64 - 1]), [[1, 2]])
    assert table.lookup([-1]).tolist() == table.lookup([2**64 - 1]).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "ids, error, text",
    [
        (np.array([True]), TypeError, "not bool"),
        (torch.tensor([True]), TypeError, "not torch.bool"),
        ("12", TypeError, "not str"),
        ([2**70], TypeError, "of object"),
        ([1.5], ValueError, "items.*float32"),
        ([3, 10], ValueError, "items.*10"),
        (torch.eye(2).long().to_sparse(), TypeError, "from_torch"),
    ],
)
def test_lookup_raises_descriptive_error_for_invalid_ids(items, ids, error, text):
    with pytest.raises(error, match=text):
        items.lookup(ids)


def test_options_support_repr_equality_and_pickling():
    assert repr(gs.Adagrad(lr=0.05)) == "Adagrad(lr=0.05, initial_accumulator_value=0.0, eps=1e-10)"
    for value in (gs.Adam(beta1=0.5), gs.Zeros(), gs.Hashed(evict_after=3), gs.Uniform(-1, 1)):
        assert pickle.loads(pickle.dumps(value)) == value != gs.Sgd()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_operations_are_ordered_on_current_stream(cluster, make_sgd_table, device):
    table = make_sgd_table(device=device)
    ids, gradients = torch.zeros(1, dtype=torch.long, device=device), torch.zeros(1, 2).to(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # Work on any other stream would read the zeros.
        ids += 7
        gradients += 1
        cluster.step_async(table.find(ids), gradients)
        merged = gs.SelectedRows(ids, gradients, 10).merge()
        assert (table.lookup(ids) * 2).tolist() == [[-2, -2]]
        assert merged.rows.tolist() == [7]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_ticket_wait_returns_result_on_another_stream(make_sgd_table, device):
    table, ids = make_sgd_table(device=device), torch.tensor([7], device=device)
    table.assign([7], [[1, 2]])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        ticket = table.find_async(ids)
    assert ticket.wait().values.tolist() == [[1, 2]]


def test_assign_and_pool_accept_list_of_signed_and_unsigned_keys(make_sgd_table):
    table, keys = make_sgd_table(rows=0, dim=1, hashed=gs.Hashed()), [1, 2**63 + 5, -1]
    table.assign(keys, [[1], [2], [3]])
    assert table.lookup(np.uint64([1, 2**63 + 5, 2**64 - 1])).tolist() == [[1], [2], [3]]
    assert table.pool(gs.RaggedTensor([keys])).values.tolist() == [[6]]


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32", "uint64"])
def test_lookup_and_pool_accept_every_integer_dtype(items, dtype):
    for ids in (np.array([3, 1], dtype), torch.tensor([3, 1], dtype=getattr(torch, dtype))):
        assert items.lookup(ids).tolist() == [[6, 7], [2, 3]]
        bags = gs.RaggedTensor.from_row_splits([0, 2], ids)
        assert items.pool(bags).values.tolist() == [[8, 10]] and bags.values.dtype == bags.dtype


def test_lookup_unwraps_result_of_functional_collective(items):
    assert items.lookup(AsyncCollectiveTensor(torch.tensor([0, 3]))[1:]).tolist() == [[6, 7]]


def test_lookup_raises_for_tensor_without_enough_storage(items):
    jagged = torch.nested.nested_tensor([torch.tensor([1])], layout=torch.jagged)
    with pytest.raises(TypeError, match="stores its elements, not a NestedTensor"):
        items.lookup(jagged)
    for storage_bytes in (0, 16):
        ids = torch.zeros(4, dtype=torch.long)[2:]
        ids.untyped_storage().resize_(storage_bytes)
        with pytest.raises(ValueError, match=f"32 bytes, but its storage has {storage_bytes}"):
            items.lookup(ids)


@pytest.mark.parametrize("method_name", ["lookup", "find"])
def test_backward_raises_when_lookup_has_overwritten_saved_tensor(items, method_name):
    out = torch.zeros(1, 2)
    loss = (out * torch.ones(2, requires_grad=True)).sum()
    getattr(items, method_name)([1], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
