"""Reads UTF-8 text from a plain or compressed file."""

import importlib
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

# The standard library's module for each format, by magic number.
_COMPRESSION_MODULES = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
}
# Replaces no-break spaces. Deletes a soft hyphen, a zero-width space, a word joiner, and a byte
# order mark, which concatenated files have after the start too.
_INVISIBLE_CHARACTERS = str.maketrans("\u00a0\u202f", "  ", "\u00ad\u200b\u2060\ufeff")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class InputFileError(Exception):
    """The message names the file and, if applicable, the line."""


def read_lines(path: Traversable, legacy_encoding: str = "utf-8") -> Iterator[str]:
    """Yields the lines in Unicode's composed form. They can end with LF, CRLF or CR.

    A line that is not UTF-8 is decoded with `legacy_encoding`.
    """
    try:
        data = _decompress_bytes(path.read_bytes())
    except ModuleNotFoundError as error:
        raise InputFileError(
            f"{path}: is compressed, and this Python lacks the module {error.name} (zstd requires "
            "Python 3.14); decompress the file"
        ) from None
    except Exception as error:  # Each compression module has its own exception types.
        raise InputFileError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", errors="surrogateescape")
    for line_number, line in enumerate(lines, start=1):
        if not line.isascii():
            try:
                if _UNDECODED_BYTE.search(line):
                    line = line.encode(errors="surrogateescape").decode(legacy_encoding)
            except UnicodeDecodeError:
                raise InputFileError(
                    f"{path}, line {line_number}: not UTF-8 text: save the file as UTF-8"
                ) from None
            line = unicodedata.normalize("NFC", line.translate(_INVISIBLE_CHARACTERS))
        yield line


def _decompress_bytes(data: bytes) -> bytes:
    for magic, module_name in _COMPRESSION_MODULES.items():
        if data.startswith(magic):
            data = importlib.import_module(module_name).decompress(data)
    if data.startswith(b"ustar\0", 257) or data.startswith(b"ustar  \0", 257):
        raise ValueError("is a tar archive; extract it")
    if not data.startswith(b"PK\3\4"):
        return data
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [
            member.filename
            for member in archive.infolist()
            # macOS adds such files to the archives that it creates.
            if not member.is_dir()
            and not PurePosixPath(member.filename).name.startswith(("._", ".DS_Store"))
        ]
        if len(names) != 1:
            raise ValueError(f"expected an archive of one file, but it has {names}; extract one")
        return archive.read(names[0])
