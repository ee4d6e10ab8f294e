"""Trains a two-tower recommender on MovieLens files, and prints its HR@10 and NDCG@10."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import gradshard as gs
import gradshard.torch
import numpy as np
import torch
import torch.distributed as dist
from interactions import PADDING_KEY, Features, Interactions, generate_ratings
from movielens import read_movielens
from text_file import InputFileError
from torch import Tensor, nn
from tqdm import tqdm

TOP_COUNT = 10
TEMPERATURE = 0.1
DROPOUT = 0.3
DENSE_LEARNING_RATE = 0.003
MAX_STEPS_PER_CHECKPOINT = 5000
# For each tower, the features of each table. Both towers use the table "items".
USER_TABLES = {"users": ["user"], "profiles": ["profile"], "items": ["history", "recent"]}
ITEM_TABLES = {"items": ["item"], "genres": ["genres"], "words": ["title"]}

# Returns a score for each item, given users and the positions at which their histories end.
Scorer = Callable[[Tensor, Tensor], Tensor]


class Tower(nn.Module):
    """Maps the features of a user or an item to a unit vector."""

    def __init__(
        self, cluster: gs.Cluster, tables: dict[str, list[str]], dim: int, lr: float, seed: int
    ) -> None:
        super().__init__()
        table_options = {
            "hashed": gs.Hashed(),
            "padding_id": PADDING_KEY,
            "init": gs.Normal(stddev=0.05),
            "seed": seed,
        }
        configs = [
            gs.torch.EmbeddingBagConfig(
                name=name,
                embedding_dim=dim,
                feature_names=features,
                pooling="mean",
                options=table_options,
            )
            for name, features in tables.items()
        ]
        self.embeddings = gs.torch.EmbeddingBagCollection(
            configs, cluster, optimizer=gs.RowwiseAdagrad(lr=lr), reduction="mean"
        )
        feature_count = sum(len(features) for features in tables.values())
        self.projection = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(feature_count * dim, dim))

    def forward(self, features: Features) -> Tensor:
        return nn.functional.normalize(self.projection(self.embeddings(features).values()))


class TwoTowerModel(nn.Module):
    def __init__(self, cluster: gs.Cluster, dim: int, lr: float, seed: int) -> None:
        super().__init__()
        self.user_tower = Tower(cluster, USER_TABLES, dim, lr, seed)
        self.item_tower = Tower(cluster, ITEM_TABLES, dim, lr, seed)

    def forward(self, users: Features, items: Features) -> tuple[Tensor, Tensor]:
        return self.user_tower(users), self.item_tower(items)


def compute_loss(
    model: nn.Module, data: Interactions, positions: Tensor, negatives: Tensor
) -> Tensor:
    """Returns the summed cross entropy of the items at `positions` against the negatives."""
    positives = data.items[positions]
    user_vectors, item_vectors = model(
        data.get_user_features(data.users[positions], positions),
        data.get_item_features(torch.cat([positives, negatives])),
    )
    positive_vectors, negative_vectors = item_vectors.split([len(positives), len(negatives)])
    positive_scores = (user_vectors * positive_vectors).sum(1, keepdim=True)
    negative_scores = user_vectors @ negative_vectors.T
    negative_scores = negative_scores.masked_fill(positives[:, None] == negatives, -math.inf)
    logits = torch.cat([positive_scores, negative_scores], dim=1) / TEMPERATURE
    return -torch.log_softmax(logits, dim=1)[:, 0].sum()


def generate_batches(
    data: Interactions, options: argparse.Namespace, epoch: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields positions and negatives, which are the same on every worker and after resuming."""
    random = np.random.default_rng([options.seed, epoch])
    shuffled = data.training_positions[random.permutation(len(data.training_positions))]
    for positions in torch.split(shuffled, options.batch):
        negatives = random.integers(len(data.item_ids), size=options.negatives)
        yield positions, torch.from_numpy(negatives)


def resume_training(
    model: nn.Module, optimizer: torch.optim.Optimizer, series: Path, settings: dict[str, object]
) -> int:
    """Returns the number of completed steps."""
    try:
        checkpoint = gs.torch.load_newest_checkpoint(series, model, optimizer)
    except gs.InvalidArgument as error:
        sys.exit(f"two_tower: cannot resume from {series}; check that --dim is unchanged: {error}")
    if checkpoint is None:
        return 0
    for name, value in settings.items():
        if checkpoint.extra.get(name) != value:
            sys.exit(
                f"two_tower: {checkpoint.directory} was trained with {name} "
                f"{checkpoint.extra.get(name)}, not {value}; use another --checkpoints directory"
            )
    return checkpoint.step


def train_model(
    model: nn.Module, cluster: gs.Cluster, data: Interactions, options: argparse.Namespace
) -> None:
    optimizer = gs.torch.CombinedOptimizer(
        torch.optim.Adam(model.parameters(), lr=DENSE_LEARNING_RATE),
        gs.torch.Optimizer(model),
    )
    settings = {
        f"--{name}": getattr(options, name) for name in ("batch", "negatives", "lr", "seed")
    }
    settings["data of digest"] = data.compute_digest()
    rank, worker_count, series = cluster.rank, cluster.workers, options.checkpoints
    first_step = resume_training(model, optimizer, series, settings) if series else 0
    if first_step > 0 and rank == 0:
        print(f"resumed from step {first_step}", file=sys.stderr)
    if worker_count > 1:
        model = nn.parallel.DistributedDataParallel(model)

    steps_per_epoch = math.ceil(len(data.training_positions) / options.batch)
    step_count = max(options.epochs * steps_per_epoch, first_step)
    is_hidden = rank > 0 or first_step == step_count
    with tqdm(total=step_count, initial=first_step, unit="step", disable=is_hidden) as progress:
        for epoch in range(first_step // steps_per_epoch, options.epochs):
            progress.set_description(f"epoch {epoch + 1}/{options.epochs}", refresh=False)
            batches = enumerate(generate_batches(data, options, epoch), epoch * steps_per_epoch + 1)
            for step, (positions, negatives) in batches:
                if step <= first_step:
                    continue
                optimizer.zero_grad()
                loss = compute_loss(model, data, positions[rank::worker_count], negatives)
                loss = loss * worker_count / len(positions)  # The workers' gradients are averaged.
                torch.autograd.backward(loss)
                optimizer.step()
                if not loss.isfinite():
                    sys.exit("two_tower: training diverged; reduce --lr")
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
                if series and (step % steps_per_epoch == 0 or step % MAX_STEPS_PER_CHECKPOINT == 0):
                    gs.torch.save_checkpoint(series, model, optimizer, keep=2, extra=settings)


def create_model_scorer(model: TwoTowerModel, data: Interactions) -> Scorer:
    items = torch.arange(len(data.item_ids))
    item_vectors: Tensor = model.item_tower(data.get_item_features(items))

    def score_items(users: Tensor, positions: Tensor) -> Tensor:
        user_vectors: Tensor = model.user_tower(data.get_user_features(users, positions))
        return user_vectors @ item_vectors.T

    return score_items


def create_popularity_scorer(data: Interactions) -> Scorer:
    counts = data.items[data.training_positions].bincount(minlength=len(data.item_ids))
    return lambda users, _: counts.float().repeat(len(users), 1)


def compute_metrics(scorer: Scorer, data: Interactions) -> tuple[float, float]:
    """Returns HR and NDCG of each user's last item, among all items that are not earlier ones.

    An item that ties with others has the mean of the metrics at the ranks that they share.
    """
    gains = torch.arange(2, TOP_COUNT + 2, dtype=torch.float64).log2().reciprocal()
    hit_sum = gain_sum = 0.0
    for positions in torch.split(data.test_positions, 256):
        users = data.users[positions]
        rows = zip(scorer(users, positions), users.tolist(), positions.tolist(), strict=True)
        for scores, user, position in rows:
            scores[data.get_earlier_items(user, position)] = -math.inf
            score = scores[data.items[position]]
            higher_count, tie_count = int((scores > score).sum()), int((scores == score).sum())
            tied_gains = gains[higher_count : higher_count + tie_count]
            hit_sum += len(tied_gains) / tie_count
            gain_sum += tied_gains.sum().item() / tie_count
    return hit_sum / len(data.test_positions), gain_sum / len(data.test_positions)


def print_recommendations(scorer: Scorer, data: Interactions, user_id: str) -> None:
    user = data.user_ids.index(user_id)
    end_position = int(data.end_positions[user])
    scores = scorer(torch.tensor([user]), torch.tensor([end_position]))[0]
    rated_items = data.get_earlier_items(user, end_position)
    scores[rated_items] = -math.inf
    print(f"top items for user {user_id}:")
    top_items = scores.topk(min(TOP_COUNT, len(scores) - len(rated_items))).indices
    for rank, item in enumerate(top_items.tolist(), start=1):
        print(f"{rank:3}. {data.titles[item]}  (id {data.item_ids[item]})")


def print_results(model: TwoTowerModel, data: Interactions, user_id: str | None) -> None:
    model_scorer = create_model_scorer(model, data)
    print(
        f"{len(data.user_ids)} users, {len(data.item_ids)} items, "
        f"{len(data.training_positions)} training ratings, {len(data.test_positions)} held out"
    )
    for name, scorer in ("two-tower", model_scorer), ("popularity", create_popularity_scorer(data)):
        hit_rate, ndcg = compute_metrics(scorer, data)
        print(f"{name:10}  HR@{TOP_COUNT} {hit_rate:.4f}  NDCG@{TOP_COUNT} {ndcg:.4f}")
    if user_id is not None:
        print_recommendations(model_scorer, data, user_id)


@contextmanager
def create_cluster(thread_count: int) -> Iterator[gs.Cluster]:
    if not dist.is_torchelastic_launched():
        with gs.Cluster.local(threads=thread_count) as cluster:
            yield cluster
        return
    dist.init_process_group("gloo")
    with gs.Cluster.from_process_group(threads=thread_count) as cluster:
        yield cluster
    dist.destroy_process_group()


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="two_tower", description=__doc__)
    add_source = parser.add_mutually_exclusive_group(required=True).add_argument
    add_source("--data", type=Path, metavar="PATH", help="a directory, zip archive or ratings file")
    add_source("--synthetic", action="store_true", help="generate a small data set")
    add = parser.add_argument
    add("--checkpoints", type=Path, metavar="DIRECTORY", help="save here, and resume from here")
    add("--recommend", metavar="USER", help="list the top items for the user with this id")
    for name, default, min_value, description in [
        ("dim", 64, 1, "vector dimension"),
        ("epochs", 6, 0, "passes over the training ratings, those before resuming included"),
        ("batch", 512, 1, "ratings per step, across all workers"),
        ("negatives", 256, 1, "negative samples, shared by a step's ratings"),
        ("lr", 0.05, 0, "learning rate of the tables"),
        ("threads", 1, 1, "threads per process"),
        ("seed", 1, 0, "seed of the initial weights, batches and dropout"),
    ]:
        parse_value = create_number_parser(type(default), min_value)
        add(f"--{name}", type=parse_value, default=default, help=f"{description} ({default})")
    if gs.has_launcher() and not dist.is_torchelastic_launched():
        sys.exit("two_tower: start several workers with torchrun, not with mpirun or srun alone")
    return parser.parse_args(arguments)


def create_number_parser(
    number_type: Callable[[str], float], min_value: int
) -> Callable[..., float]:
    def number(text: str) -> float:  # The name appears in argparse's error message.
        if not min_value <= (value := number_type(text)) < 2**31:
            raise argparse.ArgumentTypeError(f"must be at least {min_value} and below 2^31: {text}")
        return value

    return number


def train_and_evaluate(options: argparse.Namespace) -> None:
    data = Interactions(generate_ratings() if options.synthetic else read_movielens(options.data))
    if len(data.test_positions) == 0:
        sys.exit(f"two_tower: {options.data}: no user has rated two items, so none can be held out")
    if options.recommend is not None and options.recommend not in data.user_ids:
        sys.exit(
            f"two_tower: --recommend must be a user id such as {data.user_ids[0]!r}, "
            f"not {options.recommend!r}"
        )
    torch.set_num_threads(options.threads)
    with create_cluster(options.threads) as cluster:
        rank = cluster.rank
        torch.manual_seed(options.seed + rank)  # DDP copies the dense weights of rank 0.
        model = TwoTowerModel(cluster, options.dim, options.lr, options.seed)
        train_model(model, cluster, data, options)
        inference_model = gs.torch.to_inference(model)
    if rank == 0:
        print_results(inference_model, data, options.recommend)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        train_and_evaluate(parse_options(arguments))
    except (InputFileError, gs.Error) as error:
        sys.exit(f"two_tower: {error}")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    main()
