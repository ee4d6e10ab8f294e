"""Reads files of knowledge-graph triples: a head, a relation and a tail on each line."""

import csv
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from text_file import InputFileError, read_lines
from triple_columns import (
    ROLES,
    STANDARD_LAYOUT,
    ColumnLayout,
    infer_layout,
    match_layout,
    parse_header,
)

Triple = tuple[str, str, str]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def read_splits(
    paths: Sequence[Path], delimiter: str | None = None, layout: ColumnLayout | None = None
) -> list[list[Triple]]:
    """Returns each file's triples. The files must be of one graph, and the first its training set.

    `layout` applies to the files without a header. By default, it and `delimiter` are inferred.
    """
    files = [_TripleFile(path, delimiter) for path in paths]
    first_layout = files[0].header_layout or layout or files[0].infer_layout()
    splits = [files[0].parse_triples(first_layout)]
    relations = {relation for _, relation, _ in splits[0].values()}
    for file in files[1:]:
        rows = list(file.rows.values())
        file_layout = file.header_layout or layout or match_layout(rows, relations, first_layout)
        splits.append(file.parse_triples(file_layout))
    _check_first_triples(files, splits)
    return [list(triples.values()) for triples in splits]


class _TripleFile:
    def __init__(self, path: Path, delimiter: str | None) -> None:
        self.path = path
        self.lines = list(read_lines(path))
        first_line = next((line for line in self.lines if line.strip()), "")
        self.delimiter = delimiter or next((c for c in "\t;," if first_line.count(c) >= 2), "\t")
        # The fields of each line that is not blank, by line number.
        self.rows: dict[int, list[str]] = {}
        for line_number, line in enumerate(self.lines, start=1):
            with self._name_line_in_errors(line_number):
                if any(fields := _split_line(line, self.delimiter)):
                    self.rows[line_number] = fields
        if not self.rows:
            raise InputFileError(f"{path}: has no triples")
        first_row, *other_rows = self.rows.values()
        # "h r t" is a triple if its names occur in other rows.
        has_unique_names = set(first_row).isdisjoint(name for row in other_rows for name in row)
        self.header_layout = parse_header(first_row, allows_initials=has_unique_names)
        self.header = first_row if self.header_layout else None

    def infer_layout(self) -> ColumnLayout:
        try:
            layout = infer_layout(list(self.rows.values()))
        except ValueError as error:
            self.parse_triples(STANDARD_LAYOUT)  # An invalid line is the more specific error.
            raise InputFileError(f"{self.path}: {error}") from None
        if layout != STANDARD_LAYOUT:
            print(f"{self.path}: inferred --columns {layout.describe_columns()}", file=sys.stderr)
        return layout

    def parse_triples(self, layout: ColumnLayout) -> dict[int, Triple]:
        """Returns the triples by line number."""
        triples = {}
        for line_number, fields in self.rows.items():
            if fields == self.header:
                layout = self.header_layout or layout
            elif later_layout := parse_header(fields):  # Concatenated files have several headers.
                layout = later_layout
            else:
                with self._name_line_in_errors(line_number):
                    triples[line_number] = self._select_triple(fields, layout, line_number)
        if not triples:
            raise InputFileError(f"{self.path}: has no triples")
        return triples

    def _select_triple(self, fields: list[str], layout: ColumnLayout, line_number: int) -> Triple:
        line = self.lines[line_number - 1].rstrip()[:80]
        if len(fields) < layout.field_count or any(fields[layout.field_count :]):
            expected = f"{layout.field_count} fields"
            raise ValueError(
                f"expected {'head, relation and tail' if layout.field_count == 3 else expected}, "
                f"but found {len(fields)} field(s) with --delimiter {self.delimiter!r}: {line!r}; "
                "additional columns require a header or --columns"
            )
        head, relation, tail = names = [fields[index] for index in layout.role_indices]
        for role, name in zip(ROLES, names, strict=True):
            if not name:
                raise ValueError(f"the {role} is empty: {line!r}")
            if _CONTROL_CHARACTER.search(name):
                raise ValueError(f"the {role} has a control character: {name[:80]!r}")
        return head, relation, tail

    @contextmanager
    def _name_line_in_errors(self, line_number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputFileError(f"{self.path}, line {line_number}: {error}") from None


def _split_line(line: str, delimiter: str) -> list[str]:
    # One reader per line, so that an unterminated quote cannot consume the following lines.
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [field.strip() for field in next(reader)]
    except csv.Error as error:
        raise ValueError(
            f"bad quoting ({str(error)!r}): check --delimiter, and write a name that starts with "
            'a quote as """A"" b"'
        ) from None


def _check_first_triples(files: Sequence[_TripleFile], splits: Sequence[dict[int, Triple]]) -> None:
    """Rejects an unknown header instead of skipping it, because it can imply any column order."""
    first_lines = [next(iter(triples.items())) for triples in splits]
    other_triples = {triple for triples in splits for triple in triples.values()}
    other_triples -= {triple for _, triple in first_lines}
    names = {name for triple in other_triples for name in triple}
    for file, (line_number, triple) in zip(files, first_lines, strict=True):
        if not file.header and names.isdisjoint(triple):
            raise InputFileError(
                f"{file.path}, line {line_number}: {triple} looks like a header, because no other "
                "triple has any of its names; name the columns head, relation and tail, or move "
                "the triple down"
            )
