"""Identifies the columns of a file of triples, from its header or from its names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

ROLES = ("head", "relation", "tail")
_ROLE_NAMES = (
    {"head", "subject", "source", "src", "h", "s"},
    {"relation", "predicate", "relationship", "rel", "r", "p"},
    {"tail", "object", "target", "dst", "t", "o"},
)


class ColumnLayout(NamedTuple):
    role_indices: tuple[int, ...]
    """The field indices of the head, the relation and the tail."""
    field_count: int = 3

    def describe_columns(self) -> str:
        """Returns the value of --columns that selects this layout."""
        names = dict(zip(self.role_indices, ROLES, strict=True))
        return ",".join(names.get(index, "id") for index in range(self.field_count))


STANDARD_LAYOUT = ColumnLayout((0, 1, 2))


def parse_header(fields: Sequence[str], allows_initials: bool = False) -> ColumnLayout | None:
    """Returns None unless exactly one field names each role. All other fields are ignored."""
    names = [re.sub(r"[ _-]?(id|name|entity)$", "", field.strip().lower()) for field in fields]
    indices = []
    for role_names in _ROLE_NAMES:
        matches = [index for index, name in enumerate(names) if name in role_names]
        if len(matches) != 1 or (len(names[matches[0]]) == 1 and not allows_initials):
            return None
        indices += matches
    while not fields[-1]:
        fields = fields[:-1]
    return ColumnLayout(tuple(indices), len(fields))


def infer_layout(rows: Sequence[Sequence[str]]) -> ColumnLayout:
    """Infers the layout of rows without a header, or raises ValueError if it is ambiguous.

    Heads and tails share names, and there are fewer relations than entities. The head is assumed to
    precede the tail.
    """
    first_index = int(_has_row_numbers(rows))
    rows = [row[first_index : first_index + 3] for row in rows if len(row) >= first_index + 3]
    columns = [{row[index] for row in rows} for index in range(3)]
    first, middle, last = columns

    def compute_overlap(left: set[str], right: set[str]) -> float:
        return len(left & right) / max(1, len(left | right))

    outer_overlap = compute_overlap(first, last)
    middle_overlap = max(compute_overlap(first, middle), compute_overlap(middle, last))
    if outer_overlap > 0 and outer_overlap >= middle_overlap:
        order = (0, 1, 2)
    elif middle_overlap > 0.1 and last.isdisjoint(first | middle):
        order = (0, 2, 1)
    elif middle_overlap > 0.1 and first.isdisjoint(middle | last):
        order = (1, 0, 2)
    elif middle_overlap <= 0.5 and len(middle) <= 4 * min(len(first), len(last)):
        order = (0, 1, 2)
    else:
        raise ValueError(
            f"the column order is ambiguous: the columns have {len(first)}, {len(middle)} and "
            f"{len(last)} distinct names, so the second may not be the relation; add a header, or "
            "pass --columns head,relation,tail in the file's order"
        )
    return ColumnLayout(tuple(first_index + index for index in order), first_index + 3)


def match_layout(
    rows: Sequence[Sequence[str]], relations: set[str], preferred: ColumnLayout
) -> ColumnLayout:
    """Returns the layout that finds the most known `relations` in `rows`; in a tie, `preferred`."""
    first_index = int(_has_row_numbers(rows))
    layouts = [
        ColumnLayout(tuple(first_index + index for index in order), first_index + 3)
        for order in ((0, 1, 2), (0, 2, 1), (1, 0, 2))
    ]
    if len(rows[0]) >= preferred.field_count:
        layouts.insert(0, preferred)

    def count_matches(layout: ColumnLayout) -> int:
        index = layout.role_indices[1]
        return sum(index < len(row) and row[index] in relations for row in rows)

    return max(layouts, key=count_matches)


def _has_row_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Whether three fields follow a first column of consecutive integers."""
    if len(rows) < 2 or not all(row[0].isdecimal() and any(row[3:4]) for row in rows):
        return False
    return all(int(row[0]) - int(rows[0][0]) == index for index, row in enumerate(rows))
