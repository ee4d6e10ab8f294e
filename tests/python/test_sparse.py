"""The sparse types, compared with torch.sparse."""

import copy
import io
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import gradshard as gs
import numpy as np
import pytest
import torch
from torch.testing import assert_close


def make_random_coo(shape, sparse_dim, dtype, device):
    entry_count = random.choice([0, 1, 5, 40, 1500])
    indices = torch.stack([torch.randint(size, (entry_count,)) for size in shape[:sparse_dim]])
    values = (torch.randn(entry_count, *shape[sparse_dim:]) * 10 ** random.randint(0, 2)).to(dtype)
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).to(device)
    return tensor.coalesce() if random.random() < 0.3 else tensor


def assert_matches(actual, expected):
    if not torch.is_tensor(actual):
        assert str(actual) == str(actual.to_torch())
        if getattr(actual, "is_coalesced", False):
            restored = torch.sparse_coo_tensor(
                actual.indices, actual.values, actual.shape
            ).coalesce()
            assert torch.equal(restored.indices(), actual.indices)
        actual = actual.to_torch().to_dense()
    expected = expected.to_dense()
    tolerance = 1e-4 * expected.abs().max().item() if expected.is_floating_point() else 0
    assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.fixture(params=range(40))
def random_seed(request):
    random.seed(request.param)
    torch.manual_seed(request.param)


def test_random_coo_operations_match_pytorch(random_seed, device):
    shape = [random.randint(1, 7) for _ in range(random.randint(1, 4))]
    sparse_dim = random.randint(1, len(shape))
    dtype = random.choice([torch.float32, torch.float64, torch.int64])
    a, b = (make_random_coo(shape, sparse_dim, dtype, device) for _ in range(2))
    x, y, dense = gs.from_torch(a), gs.from_torch(b), b.to_dense()
    assert str(x) == str(a) and x.is_coalesced == a.is_coalesced()
    assert torch.equal(x.coalesce().indices, a.coalesce().indices())
    assert_matches(x.coalesce(), a)
    assert_matches(x.to_dense(), a)
    assert_matches(x + y, a + b)
    assert_matches(x - y, a - b)
    assert_matches(x * y, a.coalesce() * b.coalesce())
    assert_matches(-(3 * x), a * -3)
    assert_matches(x**2, a.coalesce() ** 2)
    assert_matches(x.transpose(0, sparse_dim - 1), a.transpose(0, sparse_dim - 1))
    assert_matches(gs.add(dense, x, alpha=2), dense.add(a, alpha=2))
    assert_matches(gs.sparse_mask(dense, x), dense.sparse_mask(a))
    assert_matches(gs.CooTensor.from_dense(dense, sparse_dim), b)
    gs.add_in_place(dense, x)
    assert_matches(dense, a + b)
    if dtype.is_floating_point:
        assert_matches(x / 4, a / 4)
        assert_matches(x.clip_values(0.5), a.to_dense().clamp(-0.5, 0.5))
        assert x.norm() == pytest.approx(a.to_dense().norm().item(), rel=1e-4)
        assert x.clip_norm(0.01).norm() == pytest.approx(min(0.01, x.norm()), rel=1e-4)


def test_random_matrices_and_products_match_pytorch(random_seed, device):
    rows, inner, width = (random.randint(1, 50) for _ in range(3))
    dtype = random.choice([torch.float32, torch.float64])
    a = make_random_coo((rows, inner), 2, dtype, device)
    dense, addend = (torch.randn(width, size).to(device, dtype).T for size in (inner, rows))
    for expected in (a, a.to_sparse_csr(), a.to_sparse_csc()):
        x = gs.from_torch(expected)
        assert str(x) == str(expected) and x.to_torch().layout == expected.layout
        assert_matches(x @ dense, a @ dense)
        assert_matches(
            gs.addmm(addend, x, dense, beta=2, alpha=3), addend.addmm(a, dense, beta=2, alpha=3)
        )
        for layout in ("csr", "csc"):
            assert_matches(x.to_layout(layout), a)
            assert_matches(x.to_layout(layout).transpose().to_coo(), a.t())
    assert_matches(gs.hsmm(gs.from_torch(a), dense), a @ dense)
    assert_matches(gs.smm(gs.from_torch(a), dense), a @ dense)


MATRIX = torch.tensor([[0, 1.0], [2, 0], [0, 3]])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_from_torch_and_to_torch_share_values(layout, device):
    expected = MATRIX.to(device).to_sparse(layout=layout)
    assert gs.from_torch(expected).to_torch().values().data_ptr() == expected.values().data_ptr()


def test_from_torch_coalesces_when_coalesced_flag_is_wrong():
    mislabeled = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2, 3], (3,))._coalesced_(True)
    actual = gs.from_torch(mislabeled)
    assert actual.indices.tolist() == [[0, 2]] and actual.values.tolist() == [2, 4]


def test_validated_indices_are_immutable():
    actual = gs.from_torch(MATRIX.to_sparse())
    actual.to_torch().t_()
    actual.indices.fill_(99)
    assert torch.equal(actual.to_dense(), MATRIX)
    assert not gs.CooTensor([[1, 0]], [1, 2]).coalesce().indices.flags.writeable


def test_to_torch_raises_when_index_is_out_of_range():
    with pytest.raises(RuntimeError, match="size is inconsistent"):
        gs.CooTensor([[5]], [1.0], (3,)).to_torch()


def test_selected_rows_merge_sums_duplicates_and_converts_to_torch():
    merged = gs.SelectedRows([2, 0, 2], [[1], [2], [3]], height=3).merge()
    assert (merged.rows.tolist(), merged.height, merged.dim) == ([0, 2], 3, 1)
    assert merged.to_torch().to_dense().tolist() == [[2], [0], [4]]
    assert (np.float32(2) * merged.to_coo()).values.tolist() == [[4], [8]]


def round_trip_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("matrix", [MATRIX, MATRIX.numpy()], ids=["torch", "numpy"])
def test_pickle_preserves_array_framework_for_all_sparse_types(matrix):
    coo = gs.CooTensor.from_dense(matrix)
    round_trips = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
    round_trips += [round_trip_torch_save] * torch.is_tensor(matrix)
    for tensor in (coo, coo.transpose(0, 1), coo.to_layout("csc"), coo.to_selected_rows()):
        for restored in (round_trip(tensor) for round_trip in round_trips):
            assert str(restored) == str(tensor) and type(restored.values) is type(matrix)
            assert getattr(restored, "is_coalesced", None) == getattr(tensor, "is_coalesced", None)


FACTORIES = {
    "rows": lambda values: gs.SelectedRows(np.zeros(len(values), int), values[:, None], 1),
    "coo": lambda values: gs.CooTensor(np.zeros((1, len(values)), int), values),
    "ragged": lambda values: gs.RaggedTensor.from_row_splits([0, len(values)], values),
}


@pytest.mark.parametrize("make_tensor", FACTORIES.values(), ids=FACTORIES)
def test_values_stay_valid_after_forking_pickler_and_data_reassignment(make_tensor):
    values = torch.ones(10_000_000)  # Large enough to be unmapped when freed.
    tensor = make_tensor(values)
    pickled = ForkingPickler.dumps(tensor)
    values.data = torch.zeros(1)
    assert tensor.to("cpu").values.min() == pickle.loads(pickled).values.min() == 1


@pytest.mark.parametrize("make_tensor", FACTORIES.values(), ids=FACTORIES)
def test_values_stay_valid_after_source_moves_to_shared_memory(make_tensor):
    values = torch.ones(10_000_000)
    tensors = make_tensor(values), make_tensor(values)
    values[0] = 2
    with pytest.raises(RuntimeError, match="not resizable"):
        values.resize_(20_000_000)
    values.share_memory_()
    assert [tensor.to("cpu").values.sum() for tensor in tensors] == [10_000_001] * 2


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_dense_results_propagate_gradients_to_dense_operands(layout, device):
    matrix = MATRIX.double().to(device)
    sparse = gs.from_torch(matrix.to_sparse(layout=layout))
    addend, dense = (matrix.new_empty(shape).normal_().requires_grad_() for shape in (4, (2, 4)))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: sparse @ x, dense)
        assert check(lambda a, x: gs.addmm(a, sparse, x, beta=2, alpha=-3), (addend, dense))
    coo = gs.from_torch(matrix.to_sparse())
    assert torch.autograd.gradcheck(
        lambda x: gs.add(x, coo, alpha=2), matrix.clone().requires_grad_()
    )


def test_batched_product_sums_gradient_of_shared_operand():
    batch = torch.stack([MATRIX, 2 * MATRIX])
    sparse, dense = gs.from_torch(batch.to_sparse_csr()), torch.ones(2, 1, requires_grad=True)
    product = gs.mm(sparse, dense)
    sparse.values.zero_()
    product.sum().backward()
    assert dense.grad.tolist() == [[6], [12]]


def test_sparse_results_reject_operand_that_requires_gradient():
    sparse, dense = gs.from_torch(MATRIX.to_sparse()), torch.ones(2, 1, requires_grad=True)
    for multiply in (gs.smm, gs.hsmm):
        with pytest.raises(ValueError, match="requires a gradient.*detach"):
            multiply(sparse, dense)
        with torch.no_grad():
            assert multiply(sparse, dense).to_dense().tolist() == [[1], [2], [3]]
