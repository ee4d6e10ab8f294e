"""Converts ratings to the features and the held-out items of a recommender."""

import hashlib
import re
from collections.abc import Sequence

import gradshard as gs
import numpy as np
import torch
from movielens import FLAG_GENRES, Movie, RatingData
from torch import Tensor

PADDING_KEY = 0
HISTORY_LENGTH = 20
RECENT_LENGTH = 2
MAX_BAG_LENGTH = 12

Features = dict[str, Tensor]


class Interactions:
    """Each user's distinct items in order of time. A position is an index into `items`.

    Nothing here depends on the order of the ratings in their file.
    """

    def __init__(self, data: RatingData) -> None:
        self.user_ids, user_indices = _sort_ids(data.user_ids, data.user_indices)
        self.item_ids, item_indices = _sort_ids(data.item_ids, data.item_indices)
        user_keys, item_keys = gs.hash_strings(self.user_ids), gs.hash_strings(self.item_ids)
        # Many ratings have equal timestamps. Their order must be unrelated between users, or a
        # model would learn it, and so predict the held-out items.
        tie_breaks = (user_keys | 1)[user_indices] * item_keys[item_indices]
        order = np.lexsort((tie_breaks, data.timestamps, user_indices))
        pairs = user_indices[order].astype(np.int64) * len(item_keys) + item_indices[order]
        # Only the first of repeated ratings counts, so a held-out item is never in the history.
        order = order[np.sort(np.unique(pairs, return_index=True)[1])]
        self.users = torch.from_numpy(user_indices[order]).long()
        self.items = torch.from_numpy(item_indices[order]).long()

        counts = self.users.bincount()
        self.end_positions = counts.cumsum(0)
        self.start_positions = self.end_positions - counts
        self.test_positions = self.end_positions[counts > 1] - 1
        is_training = torch.ones_like(self.users, dtype=torch.bool)
        is_training[self.test_positions] = False
        self.training_positions = is_training.nonzero().flatten()

        movies = [data.movies.get(item_id, Movie(item_id, [])) for item_id in self.item_ids]
        self.titles = [movie.title for movie in movies]
        profiles = [data.profiles.get(user_id, {}) for user_id in self.user_ids]
        self._user_features = {
            "user": torch.from_numpy(user_keys),
            "profile": _hash_bags([_get_profile_tokens(profile) for profile in profiles]),
        }
        self._item_features = {
            "item": torch.from_numpy(item_keys),
            "genres": _hash_bags([movie.genres for movie in movies]),
            # In reverse, so that truncation keeps the year.
            "title": _hash_bags([re.findall(r"\w+", title.lower())[::-1] for title in self.titles]),
        }

    def get_item_features(self, items: Tensor) -> Features:
        return {name: keys[items] for name, keys in self._item_features.items()}

    def get_user_features(self, users: Tensor, positions: Tensor) -> Features:
        """Each user's history has only the items before the corresponding position."""
        earlier_positions = positions[:, None] - 1 - torch.arange(HISTORY_LENGTH)
        history = self._item_features["item"][self.items[earlier_positions.clamp(min=0)]]
        history[earlier_positions < self.start_positions[users, None]] = PADDING_KEY
        features = {name: keys[users] for name, keys in self._user_features.items()}
        return {**features, "history": history, "recent": history[:, :RECENT_LENGTH]}

    def get_earlier_items(self, user: int, position: int) -> Tensor:
        return self.items[int(self.start_positions[user]) : position]

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        features = [*self._user_features.values(), *self._item_features.values()]
        for tensor in [self.users, self.items, *features]:
            digest.update(tensor.numpy().data)
        return digest.hexdigest()[:16]


def _sort_ids(
    ids: list[str], indices: np.typing.NDArray[np.int32]
) -> tuple[list[str], np.typing.NDArray[np.int32]]:
    """Returns the sorted ids, and `indices` renumbered to match."""
    order = sorted(range(len(ids)), key=ids.__getitem__)
    return [ids[index] for index in order], np.argsort(order).astype(np.int32)[indices]


def _get_profile_tokens(profile: dict[str, str]) -> list[str]:
    age = profile.get("age", "")
    values = {
        "age": str(int(age) // 10 * 10) if age.isdecimal() else age,
        "gender": profile.get("gender"),
        "occupation": profile.get("occupation"),
        "region": profile.get("zip", "")[:1],
    }
    return [f"{name}={value}" for name, value in values.items() if value]


def _hash_bags(bags: Sequence[list[str]]) -> Tensor:
    """Returns a matrix with the keys of each bag's strings, followed by padding."""
    bags = [bag[:MAX_BAG_LENGTH] for bag in bags]
    lengths = np.array([len(bag) for bag in bags])
    keys = np.full((len(bags), max(lengths.max(), 1)), PADDING_KEY, np.int64)
    is_string = np.arange(keys.shape[1]) < lengths[:, None]
    keys[is_string] = gs.hash_strings([string for bag in bags for string in bag])
    return torch.from_numpy(keys)


def generate_ratings(user_count: int = 300, item_count: int = 200) -> RatingData:
    """Each user prefers one genre, which the occupation reveals, and popular movies."""
    genres, ratings_per_user = FLAG_GENRES[1:11], 10
    random = np.random.default_rng(0)
    items, user_genres = np.arange(item_count), random.integers(len(genres), size=user_count)
    is_preferred = items % len(genres) == user_genres[:, None]
    scores = 5 * is_preferred - 0.3 * np.log1p(items) + random.gumbel(size=is_preferred.shape)
    item_indices = np.argsort(-scores)[:, :ratings_per_user].flatten().astype(np.int32)
    user_ids, item_ids = [f"u{i}" for i in range(user_count)], [f"m{i}" for i in items]
    return RatingData(
        user_ids,
        item_ids,
        user_indices=np.arange(user_count, dtype=np.int32).repeat(ratings_per_user),
        item_indices=item_indices,
        timestamps=random.random(len(item_indices)),
        movies={
            item_id: Movie(f"{genres[i % len(genres)]} {i}", [genres[i % len(genres)]])
            for i, item_id in enumerate(item_ids)
        },
        profiles={
            user_id: {"occupation": str(genre)}
            for user_id, genre in zip(user_ids, user_genres, strict=True)
        },
    )
