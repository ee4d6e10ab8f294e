"""The binaries of the installed package."""

import re
import subprocess
from pathlib import Path

import gradshard as gs
import pytest

# The newest symbol versions in the libstdc++ of GCC 12, which Debian 12 has.
MAX_SYMBOL_VERSIONS = {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}


@pytest.mark.parametrize("pattern", ["_engine*.so", "lib/*.so", "bin/*"])
def test_binaries_require_no_libstdcxx_newer_than_that_of_gcc_12(pattern):
    """python/libstdcxx_compat.cpp must define any symbol that this test reports."""
    binaries = Path(gs.__file__).parent.glob(pattern)
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    imports = re.findall(r"(\S+)@(GLIBCXX|CXXABI)_([\d.]+)", symbols)
    assert imports
    assert [
        name
        for name, library, version in imports
        if tuple(map(int, version.split("."))) > MAX_SYMBOL_VERSIONS[library]
    ] == []
