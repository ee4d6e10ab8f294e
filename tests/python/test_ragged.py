"""RaggedTensor, and its compatibility with k2's API."""

import io
import pickle

import numpy as np
import pytest
import torch
from gradshard import RaggedTensor


@pytest.fixture(params=[torch.int32, torch.float32, torch.float64])
def make_ragged(request, device):
    return lambda lists: RaggedTensor(lists, dtype=request.param, device=device)


def test_constructor_returns_equal_tensors_for_lists_and_text(make_ragged, device):
    bags = make_ragged("[[[4] [5 6] []] [[7]]]")
    assert (
        bags
        == make_ragged([[[4], (5, 6), []], [np.array([7])]])
        != make_ragged([[[4], [5, 6]], [[7]]])
    )
    assert (bags.num_axes, bags.dim0, len(bags), bags.device) == (3, 2, 2, device)
    assert [bags.tot_size(axis) for axis in range(3)] == [2, 4, 4]
    assert bags.dtype == bags.values.dtype and make_ragged(str(bags)) == bags


def test_constructor_infers_dtype_from_values():
    lists = ([[1]], [[]], [], [[1, 0.5]], [[2**40]], [[2**64 - 1]])
    expected_dtypes = ["int32", "int32", "int32", "float32", "int64", "int64"]
    assert [RaggedTensor(item).dtype.name for item in lists] == expected_dtypes


def test_constructor_raises_for_mixed_depth_or_recursive_lists():
    recursive_list = []
    recursive_list.append(recursive_list)
    for lists in ([1, 2], [[1], 2], [[[1]], [2]], recursive_list):
        with pytest.raises(ValueError, match="list"):
            RaggedTensor(lists)


def test_values_are_mutable_but_not_assignable(make_ragged):
    bags = make_ragged([[4], [], [5, 6]])
    clone = bags.clone()
    bags.values[-1] *= 3
    assert bags == make_ragged([[4], [], [5, 18]]) != clone
    with pytest.raises(AttributeError):
        bags.values = 1


def test_getitem_selects_lists_by_index_or_index_vector(make_ragged, device):
    bags, order = make_ragged([[4], [], [5, 6]]), RaggedTensor([[2, 0, 2]], device=device)
    assert [item.tolist() for item in bags] == [[4], [], [5, 6]] and bags[-1].tolist() == [5, 6]
    assert bags[order[0]] == make_ragged([[5, 6], [4], [5, 6]])
    assert make_ragged("[[[1] []] [[2 3]]]")[1] == make_ragged([[2, 3]])


def test_getstate_returns_row_splits_and_name_for_each_axis(make_ragged):
    state = make_ragged([[[4], [5, 6]], [[]]]).__getstate__()
    state_lists = [part if isinstance(part, str) else part.tolist() for part in state]
    assert type(state) is tuple and state[0].dtype == torch.int32
    assert state_lists == [[0, 2, 3], "row_ids1", [0, 1, 3, 3], "row_ids2", [4, 5, 6]]


def test_pickle_and_torch_save_round_trip(make_ragged):
    for bags in (make_ragged([[4], []]), make_ragged([[[4], [5, 6]], [[]]])):
        file = io.BytesIO()
        torch.save(bags, file)
        assert torch.load(io.BytesIO(file.getvalue())) == pickle.loads(pickle.dumps(bags)) == bags


def test_from_row_splits_and_from_row_ids_return_equal_tensors():
    bags = RaggedTensor.from_row_splits([0, 2, 2, 3, 3], np.int32([4, 5, 6]))
    assert bags == RaggedTensor.from_row_ids([bags.row_ids(1)], bags.values, dim0=4)
    assert bags.row_ids(1).tolist() == [0, 0, 2] and bags.sum().tolist() == [9, 0, 6, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sum_propagates_gradient_to_values(dtype, device):
    bags = RaggedTensor([[4, 5], [], [6]], dtype=dtype, device=device)
    assert bags.grad is None and bags.requires_grad is False and not bags.sum().requires_grad
    bags.requires_grad = True
    assert bags.requires_grad_(False).requires_grad is False
    sums = bags.requires_grad_().sum()
    (sums * sums).sum().backward()
    assert sums.tolist() == [9, 0, 6] and bags.grad.tolist() == [18, 18, 12]


def test_sum_propagates_gradient_to_source_of_values():
    source = torch.ones(3, requires_grad=True)
    RaggedTensor.from_row_splits([0, 1, 3], source * 2).sum().backward(torch.tensor([1.0, 5]))
    assert source.grad.tolist() == [2, 10, 10]
    bags = RaggedTensor([[0.5]]).requires_grad_()
    bags.sum().sum().backward()
    assert bags.grad.tolist() == [1]


def test_sum_returns_int64_when_int32_would_overflow():
    for dtype in (None, torch.int32):
        sums = RaggedTensor([[2**30, 2**30, 5], []], dtype=dtype).sum()
        assert sums.tolist() == [2**31 + 5, 0]
