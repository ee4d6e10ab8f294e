"""Reads ratings, movies and users in the formats of the MovieLens releases."""

import csv
import re
import sys
import zipfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources.abc import Traversable
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from text_file import InputFileError, read_lines

# The genre of each flag in u.item.
FLAG_GENRES = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy "
    "Film-Noir Horror Musical Mystery Romance Sci-Fi Thriller War Western"
).split()
RATING_COLUMNS = ["user", "item", "rating", "timestamp"]
RATING_FILE_NAMES = ["u.data", "ratings.dat", "ratings.csv", "rating.csv"]
# For each file name, the columns of a file without a header. If there are none, it requires one.
MOVIE_FILES = {
    "u.item": ["item", "title", "date", "video_date", "url", *FLAG_GENRES],
    "movies.dat": ["item", "title", "genres"],
    "movies.csv": ["item", "title", "genres"],
    "movie.csv": [],
}
USER_FILES = {
    "u.user": ["user", "age", "gender", "occupation", "zip"],
    "users.dat": ["user", "gender", "age", "occupation", "zip"],
    "users.csv": [],
}
# Header names, in lower case and without separators, that differ from the column's name.
COLUMN_ALIASES = {
    "userid": "user",
    "itemid": "item",
    "movieid": "item",
    "movie": "item",
    "time": "timestamp",
    "unixtimestamp": "timestamp",
    "movietitle": "title",
    "genre": "genres",
    "sex": "gender",
    "zipcode": "zip",
}
DELIMITERS = ["::", "\t", "|", ";", ","]

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zip)$")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_DECIMAL_NUMBER = re.compile(r"-?\d+(\.\d*)?")
_RATING = re.compile(r"(10|\d)([.,]\d*)?([eE][+-]0+|[eE]-0*1)?")

Record = dict[str, str]


@dataclass
class Movie:
    title: str
    genres: list[str]


@dataclass
class RatingData:
    """The three arrays have one element per rating, in any order."""

    user_ids: list[str]
    item_ids: list[str]
    user_indices: NDArray[np.int32]
    item_indices: NDArray[np.int32]
    timestamps: NDArray[np.float64]
    # By id. An id can be absent.
    movies: dict[str, Movie]
    profiles: dict[str, Record]


def read_movielens(path: Path) -> RatingData:
    """`path` is a release's directory or zip archive, or a ratings file in such a directory."""
    try:
        ratings_path, directory = _find_ratings_file(path)
        files = _list_files(directory)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputFileError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    data = _read_ratings(ratings_path)
    movie_records = _read_features(files, MOVIE_FILES, ["item", "title"], data.item_ids)
    data.movies = {item_id: _parse_movie(record) for item_id, record in movie_records.items()}
    data.profiles = _read_features(files, USER_FILES, ["user"], data.user_ids)
    return data


def _list_files(directory: Traversable) -> dict[str, Traversable]:
    """Returns the entries by lower-case name. A compressed file also has its original name."""
    files = {entry.name.lower(): entry for entry in directory.iterdir()}
    return {_COMPRESSION_SUFFIX.sub("", name): entry for name, entry in files.items()} | files


def _find_ratings_file(path: Path) -> tuple[Traversable, Traversable]:
    """Returns the ratings file and its directory."""
    root: Traversable = path
    if not path.is_dir():
        if not zipfile.is_zipfile(path):
            return path, path.parent
        with zipfile.ZipFile(path) as archive:
            if len(archive.namelist()) == 1:
                return path, path.parent
        root = zipfile.Path(path)
    for directories in ([root], filter(lambda entry: entry.is_dir(), root.iterdir())):
        matches = [
            (entry, directory)
            for directory in directories
            for name, entry in _list_files(directory).items()
            if name in RATING_FILE_NAMES
        ]
        if len(matches) > 1:
            names = ", ".join(sorted(str(entry) for entry, _ in matches))
            raise InputFileError(f"{path}: has several ratings files; pass one of {names}")
        if matches:
            return matches[0]
    raise InputFileError(
        f"{path}: has none of {', '.join(RATING_FILE_NAMES)}; pass the ratings file itself"
    )


def _read_ratings(path: Traversable) -> RatingData:
    users: dict[str, int] = {}
    items: dict[str, int] = {}
    user_indices, item_indices, timestamps = array("i"), array("i"), array("d")
    for line_number, record in _read_records(path, RATING_COLUMNS, ["user", "item", "timestamp"]):
        try:
            # The model does not use the rating, but an invalid one indicates misplaced columns.
            if not _RATING.fullmatch(rating := record.get("rating") or "0"):
                raise ValueError(
                    f"rating must be a number from 0 to 10, not {rating!r}; the columns must be "
                    "userId, movieId, rating and timestamp, or have a header with these names"
                )
            timestamps.append(_parse_timestamp(record["timestamp"]))
        except ValueError as error:
            raise InputFileError(f"{path}, line {line_number}: {error}") from None
        user_indices.append(users.setdefault(record["user"], len(users)))
        item_indices.append(items.setdefault(record["item"], len(items)))
    if not timestamps:
        raise InputFileError(f"{path}: has no ratings")
    arrays = np.asarray(user_indices), np.asarray(item_indices), np.asarray(timestamps)
    return RatingData(list(users), list(items), *arrays, movies={}, profiles={})


def _parse_timestamp(text: str) -> float:
    if _DECIMAL_NUMBER.fullmatch(text):
        return float(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"timestamp must be a number or a time such as 2005-04-02 23:53:47, not {text!r}"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _read_features(
    files: dict[str, Traversable],
    columns_by_name: dict[str, list[str]],
    required_columns: list[str],
    rated_ids: list[str],
) -> dict[str, Record]:
    """Returns the records of the first of the named files that exists, by id."""
    name = next((name for name in columns_by_name if name in files), None)
    if name is None:
        return {}
    path, id_column = files[name], required_columns[0]
    # The 100K and 1M releases have titles in Latin-1, and the others in UTF-8.
    legacy_encoding = "utf-8" if name.endswith(".csv") else "latin-1"
    records: dict[str, Record] = {}
    for line_number, record in _read_records(
        path, columns_by_name[name], required_columns, legacy_encoding
    ):
        if records.setdefault(record[id_column], record) != record:
            raise InputFileError(
                f"{path}, line {line_number}: {id_column} {record[id_column]!r} has an earlier "
                "line with other values"
            )
    if missing_ids := [rated_id for rated_id in rated_ids if rated_id not in records]:
        message = (
            f"{path}: lacks {len(missing_ids)} of the {len(rated_ids)} {id_column} ids in the "
            f"ratings, such as {missing_ids[0]!r}"
        )
        if 2 * len(missing_ids) > len(rated_ids):
            raise InputFileError(
                f"{message}; the files must be of one release, and spell the ids alike"
            )
        print(f"{message}; they have no features", file=sys.stderr)
    return records


def _parse_movie(record: Record) -> Movie:
    genres = [genre.strip() for genre in record.get("genres", "").split("|")]
    genres += [genre for genre in FLAG_GENRES if record.get(genre) == "1"]
    return Movie(record["title"], [genre for genre in genres if genre])


def _read_records(
    path: Traversable,
    default_columns: list[str],
    required_columns: list[str],
    legacy_encoding: str = "utf-8",
) -> Iterator[tuple[int, Record]]:
    """Yields the line number and the values by column of each line, except a header."""
    lines: Iterator[tuple[int, str]] = enumerate(read_lines(path, legacy_encoding), start=1)
    first_line = next((entry for entry in lines if entry[1].strip(" \t\n,;")), None)
    if first_line is None:
        return
    delimiter, header = _parse_first_line(first_line[1], len(default_columns), required_columns[0])
    columns = header or default_columns
    for column in required_columns:
        if columns.count(column) != 1:
            raise InputFileError(
                f"{path}, line {first_line[0]}: the header must have one {column!r} column, but "
                f"is {first_line[1].strip()!r}"
            )
    for line_number, line in lines if header else chain([first_line], lines):
        try:
            record = _parse_record(line, delimiter, columns, required_columns)
        except (ValueError, csv.Error) as error:
            hint = "; remove any lines above the header" if line_number == first_line[0] else ""
            raise InputFileError(f"{path}, line {line_number}: {error}{hint}") from None
        if record:
            yield line_number, record


def _parse_first_line(
    line: str, default_column_count: int, id_column: str
) -> tuple[str, list[str] | None]:
    """Returns the delimiter, and the columns if the line is a header."""
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in line] or [","]
    for delimiter in delimiters:
        columns = [_parse_column_name(name) for name in line.split(delimiter)]
        if id_column in columns:
            return delimiter, columns
    matches = (d for d in delimiters if len(_split_line(line, d)) == default_column_count)
    return next(matches, delimiters[0]), None


def _parse_column_name(text: str) -> str:
    name = re.sub(r'[\s_"-]', "", text.lower())
    return COLUMN_ALIASES.get(name, name)


def _parse_record(
    line: str, delimiter: str, columns: Sequence[str], required_columns: Sequence[str]
) -> Record | None:
    """Returns None for a blank line."""
    if _CONTROL_CHARACTER.search(line):
        raise ValueError("has a control character; save the file as UTF-8 text")
    fields = _split_line(line, delimiter)
    if not any(fields):
        return None
    if len(fields) < len(columns) or any(fields[len(columns) :]):
        raise ValueError(
            f"expected {len(columns)} fields ({', '.join(columns[:5])}) separated by "
            f"{delimiter!r}, but got {len(fields)}: {line.strip()[:80]!r}"
        )
    record = dict(zip(columns, fields, strict=False))
    for column in required_columns:
        if not record[column]:
            raise ValueError(f"the {column!r} field is empty")
    return record


def _split_line(line: str, delimiter: str) -> list[str]:
    if '"' in line and len(delimiter) == 1:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        fields = line.split(delimiter)
    return [field.strip() for field in fields]
