import gradshard as gs
import numpy as np
import pytest

# XXH64 with seed 0. Stored tables depend on these values.
GOLDEN_HASHES = {
    "": 0xEF46DB3751D8E999,
    "a": 0xD24EC4F1A98C6E5B,
    "abc": 0x44BC2CF5AD770999,
    "Nobody inspects the spammish repetition": 0xFBCEA83C8A378BF1,
}


@pytest.mark.parametrize("dtype", [None, object, "U", "S", np.dtypes.StringDType()])
def test_hash_strings_returns_xxh64_for_every_string_dtype(dtype):
    strings = list(GOLDEN_HASHES)
    keys = gs.hash_strings(strings if dtype is None else np.array(strings, dtype))
    assert keys.dtype == np.int64
    assert keys.view(np.uint64).tolist() == list(GOLDEN_HASHES.values())


def test_hash_strings_uses_the_seed():
    assert gs.hash_strings("xxhash", seed=20141025).view(np.uint64) == 0xB559B98D844E0635


def test_hash_strings_hashes_all_utf8_bytes():
    strings = ["Amélie", "千尋", "a\0b", "a\0", "a"]
    keys = gs.hash_strings(strings).tolist()
    assert keys == gs.hash_strings([string.encode() for string in strings]).tolist()
    assert len(set(keys)) == len(strings)


def test_hash_strings_keeps_the_shape():
    strings = np.array([["a", "b", "c"], ["d", "e", "f"]])
    assert gs.hash_strings(strings.T).tolist() == gs.hash_strings(strings).T.tolist()
    assert gs.hash_strings("a").shape == ()
    assert gs.hash_strings([[], []]).shape == (2, 0)


@pytest.mark.parametrize("element", [None, 7, float("nan"), ["b", "c"]])
def test_hash_strings_rejects_an_element_that_is_not_a_string(element):
    with pytest.raises(TypeError, match="element 1 must be str or bytes"):
        gs.hash_strings(["a", element])


def test_hash_strings_rejects_a_lone_surrogate():
    with pytest.raises(UnicodeEncodeError):
        gs.hash_strings(["\ud800"])
