"""Converts inputs that the engine cannot read in place."""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._engine import InvalidArgument


def get_dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


def copy_to_native_array(source: Any, role: str) -> NDArray[Any]:
    """Returns a contiguous copy in native byte order. Python floats become float32."""
    array = np.asarray(source)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(
            f"expected an array of numbers, not {type(source).__name__} of {array.dtype}"
        )
    is_narrow = array.dtype.kind in "iu" and array.itemsize < (8 if array.dtype.kind == "u" else 4)
    if is_narrow and role in ("indices", "ragged_values"):
        return array.astype(np.int64, order="C")
    if hasattr(source, "dtype") or (role != "rows" and array.dtype.kind != "f"):
        return array.astype(array.dtype.newbyteorder("="), order="C")
    # NumPy converts a list of integers to floats if only some of them need uint64.
    if role != "rows" and (array >= 2**63).any():
        items = np.array(source, object).ravel()
        if all(isinstance(item, int | np.integer) for item in items):
            return np.array([int(key) % 2**64 for key in items], np.uint64).reshape(array.shape)
    return array.astype(np.float32)


def convert_to_int64(array: Any) -> Any:
    return array.astype(np.int64) if isinstance(array, np.ndarray) else array.long()


def is_list(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def flatten_lists(lists: Any, dtype: str | None) -> tuple[list[NDArray[Any]], NDArray[Any]]:
    """Returns the row splits and values. Without `dtype`, integer values are int32 if they fit."""
    splits: list[NDArray[Any]] = []
    items = list(lists)
    while not splits or any(map(is_list, items)):
        if not all(map(is_list, items)):
            raise InvalidArgument(f"axis {len(splits)} has a number where a list is expected")
        if len(splits) == 15:
            raise InvalidArgument("the maximum nesting depth of lists is 16")
        splits.append(np.cumsum([0, *map(len, items)]))
        items = list(chain.from_iterable(items))
    values = copy_to_native_array(items, "values") if dtype is None else np.array(items, dtype)
    if dtype is None and values.dtype == np.uint64:
        return splits, values.view(np.int64)
    fits_int32 = values.dtype.kind != "f" and np.array_equal(values, values.astype(np.int32))
    return splits, values.astype(np.int32) if dtype is None and (
        fits_int32 or not items
    ) else values
