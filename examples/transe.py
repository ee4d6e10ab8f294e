"""Trains TransE on files of triples, and prints its filtered MRR and Hits@10."""

import argparse
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import gradshard as gs
import gradshard.torch
import numpy as np
import torch
from text_file import InputFileError
from torch import Tensor
from triple_columns import parse_header
from triples import Triple, read_splits

# Distances and penalties are means over a vector, so these constants are independent of --dim.
DISTANCE_SCALE = 16.0
DISTANCE_PENALTY = 0.04
WEIGHT_PENALTY = 0.2
INITIAL_RANGE = 0.01
# With the default 1e-10, Adagrad applies a full step for a first gradient that is rounding error.
EPSILON = 1e-4

Lookup = Callable[[Tensor], Tensor]
AnswerIndex = dict[tuple[int, int], list[int]]


class Vocabulary:
    """Assigns an index to each entity and relation in the training triples."""

    def __init__(self, triples: Sequence[Triple]) -> None:
        entities = sorted({name for head, _, tail in triples for name in (head, tail)})
        relations = sorted({relation for _, relation, _ in triples})
        self.entities = {name: index for index, name in enumerate(entities)}
        self.relations = {name: index for index, name in enumerate(relations)}

    def encode_queries(self, triples: Sequence[Triple]) -> Tensor:
        """Returns (entity, relation, answer) rows, two per triple whose names are all known.

        A head is queried as the tail of the inverse relation, which has a separate vector.
        """
        rows = []
        for head, relation, tail in triples:
            if head in self.entities and relation in self.relations and tail in self.entities:
                h, r, t = self.entities[head], self.relations[relation], self.entities[tail]
                rows += [(h, r, t), (t, r + len(self.relations), h)]
        return torch.tensor(rows, dtype=torch.int64).reshape(-1, 3)


@dataclass
class Weights:
    entities: Tensor
    relations: Tensor


def compute_loss(entities: Lookup, relations: Lookup, queries: Tensor, negatives: Tensor) -> Tensor:
    """Returns the summed cross entropy of the answers against the negatives, plus penalties."""
    source, relation, answer = queries.unbind(1)
    rows = entities(torch.cat([source, answer, negatives]))
    source_rows, positive_rows, negative_rows = torch.split(
        rows, [len(queries), len(queries), len(negatives)]
    )
    prediction = source_rows + relations(relation)
    dim = rows.shape[1]

    scale = DISTANCE_SCALE / dim
    positive_distances = (prediction - positive_rows).abs().sum(1, keepdim=True) * scale
    negative_distances = torch.cdist(prediction, negative_rows, p=1) * scale
    negative_distances = negative_distances.masked_fill(answer[:, None] == negatives, math.inf)
    logits = -torch.cat([positive_distances, negative_distances], dim=1)
    # Random negatives soon become too easy. The distance penalty keeps pulling the answer closer.
    return (
        -torch.log_softmax(logits, dim=1)[:, 0].sum()
        + DISTANCE_PENALTY * positive_distances.square().sum()
        + WEIGHT_PENALTY / dim * (source_rows.square().sum() + positive_rows.square().sum())
    )


def train_model(
    entities: Lookup,
    relations: Lookup,
    optimizer: torch.optim.Optimizer,
    queries: Tensor,
    options: argparse.Namespace,
    rank: int = 0,
    worker_count: int = 1,
) -> None:
    # All workers draw the same batches and negatives, so their gradients sum to a single worker's.
    generator = torch.Generator().manual_seed(options.seed + 1)
    entity_count = int(queries[:, 0].max()) + 1
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=options.epochs)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    for epoch in range(1, options.epochs + 1):
        loss_sum, query_count = 0.0, 0
        shuffled = queries[torch.randperm(len(queries), generator=generator)]
        for batch in torch.split(shuffled, options.batch):
            negatives = torch.randint(entity_count, (options.negatives,), generator=generator)
            local_batch = batch[rank::worker_count]
            optimizer.zero_grad()
            loss = compute_loss(entities, relations, local_batch, negatives)
            torch.autograd.backward(loss)
            optimizer.step()
            loss_sum, query_count = loss_sum + loss.item(), query_count + len(local_batch)
        scheduler.step()
        if rank == 0:
            wall, cpu = time.perf_counter() - start_time, time.process_time() - start_cpu_time
            times = f"{wall:.1f} s  {cpu:.1f} s of CPU"
            print(f"epoch {epoch}  loss {loss_sum / query_count:.4f}  {times}", file=sys.stderr)


def train_on_gradshard(
    initial: Weights, queries: Tensor, options: argparse.Namespace
) -> Weights | None:
    """Returns the trained weights on worker 0, and None on the others."""
    create_cluster = gs.Cluster.mpi if gs.has_launcher() else gs.Cluster.local
    with create_cluster(threads=options.threads) as cluster:
        table_optimizer = gs.Adagrad(lr=options.lr, eps=EPSILON)
        entities, relations = (
            gs.torch.Embedding.from_pretrained(
                rows, cluster, name, optimizer=table_optimizer, reduction="sum"
            )
            for name, rows in (("entities", initial.entities), ("relations", initial.relations))
        )
        optimizer = gs.torch.Optimizer(cluster)
        train_model(entities, relations, optimizer, queries, options, cluster.rank, cluster.workers)
        trained = Weights(entities.full_weight(), relations.full_weight())
        return trained if cluster.rank == 0 else None


def train_on_torch(initial: Weights, queries: Tensor, options: argparse.Namespace) -> Weights:
    entities, relations = (
        torch.nn.Embedding(len(rows), rows.shape[1], sparse=True, _weight=rows)
        for rows in (initial.entities, initial.relations)
    )
    optimizer = torch.optim.Adagrad([entities.weight, relations.weight], options.lr, eps=EPSILON)
    # The checks are off by default too, but PyTorch warns unless that is explicit.
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        train_model(entities, relations, optimizer, queries, options)
    return Weights(entities.weight.detach(), relations.weight.detach())


def create_initial_weights(vocabulary: Vocabulary, dim: int, seed: int) -> Weights:
    generator = torch.Generator().manual_seed(seed)
    entities, relations = (
        torch.empty(rows, dim).uniform_(-INITIAL_RANGE, INITIAL_RANGE, generator=generator)
        for rows in (len(vocabulary.entities), 2 * len(vocabulary.relations))
    )
    return Weights(entities, relations)


def group_answers(queries: Tensor) -> AnswerIndex:
    answers = defaultdict(list)
    for source, relation, answer in queries.tolist():
        answers[source, relation].append(answer)
    return answers


def compute_filtered_ranks(weights: Weights, queries: Tensor, known_answers: AnswerIndex) -> Tensor:
    """Ranks each answer among the entities not in `known_answers`. Ties get their mean rank."""
    ranks = []
    for batch in torch.split(queries, 64):
        predictions = weights.entities[batch[:, 0]] + weights.relations[batch[:, 1]]
        distances = torch.cdist(predictions, weights.entities, p=1)
        for row, (source, relation, answer) in zip(distances, batch.tolist(), strict=True):
            distance = row[answer].item()
            row[[answer, *known_answers[source, relation]]] = math.nan  # Never less or equal.
            ranks.append(1 + int((row < distance).sum()) + int((row == distance).sum()) / 2)
    return torch.tensor(ranks, dtype=torch.float64)


def format_metrics(ranks: Tensor, triple_count: int) -> str:
    """Triples with a name that is absent from the training set count as misses."""
    mrr = ranks.reciprocal().sum().item() / (2 * triple_count)
    hits = (ranks <= 10).sum().item() / (2 * triple_count)
    unseen_count = triple_count - len(ranks) // 2
    return (
        f"MRR {mrr:.4f}  Hits@10 {hits:.4f}  "
        f"({triple_count} triples, of which {unseen_count} have a name unseen in training "
        "and count as misses)"
    )


def save_vectors(path: Path, vocabulary: Vocabulary, weights: Weights) -> None:
    forward, inverse = weights.relations.chunk(2)
    try:
        np.savez(
            path,
            entity_names=np.array(list(vocabulary.entities)),
            entities=weights.entities.numpy(),
            relation_names=np.array(list(vocabulary.relations)),
            relations=forward.numpy(),
            inverse_relations=inverse.numpy(),
        )
    except OSError as error:
        sys.exit(f"transe: {path}: {error.strerror}")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="transe", description=__doc__)
    add = parser.add_argument
    add("--train", type=Path, required=True, metavar="FILE", help="training triples")
    add("--valid", type=Path, metavar="FILE", help="validation triples")
    add("--test", type=Path, metavar="FILE", help="test triples")
    add("--delimiter", help="the field delimiter (default: a tab, semicolon or comma)")
    add("--columns", help="the columns of files without a header, such as id,head,tail,relation")
    add("--output", type=Path, metavar="FILE.npz", help="output file for the names and vectors")
    add("--backend", choices=["gradshard", "torch"], default="gradshard", help="embedding backend")
    for name, default, description in [
        ("dim", 256, "vector dimension"),
        ("epochs", 40, "passes over the training triples"),
        ("batch", 512, "queries per step, across all workers"),
        ("negatives", 32, "negative samples, shared by a step's queries"),
        ("lr", 0.3, "Adagrad's initial learning rate"),
        ("threads", 1, "threads per process"),
        ("seed", 1, "seed of the initial weights, batches and negatives"),
    ]:
        add(f"--{name}", type=type(default), default=default, help=f"{description} ({default})")
    options = parser.parse_args(arguments)

    for name in ("dim", "epochs", "batch", "negatives", "lr", "threads"):
        if not 0 < getattr(options, name) < 2**31:
            sys.exit(f"transe: --{name} must be above 0 and below 2^31: {getattr(options, name)}")
    if not 0 <= options.seed < 2**31:
        sys.exit(f"transe: --seed must be at least 0 and below 2^31: {options.seed}")
    if options.delimiter is not None:
        options.delimiter = options.delimiter.replace("\\t", "\t")
        if len(options.delimiter) != 1 or options.delimiter in '"\r\n':
            sys.exit(f"transe: --delimiter must be a character such as ',': {options.delimiter!r}")
    options.layout = parse_header((options.columns or "").split(","), allows_initials=True)
    if options.columns is not None and not options.layout:
        sys.exit(f"transe: --columns must name head, relation and tail once: {options.columns!r}")
    if options.backend == "torch" and gs.has_launcher():
        sys.exit("transe: --backend torch requires a single process; run it without mpirun")
    # Detect an invalid --output before training.
    if output := options.output:
        if output.suffix != ".npz" or output.is_dir():
            sys.exit(f"transe: --output must be a file whose name ends in .npz: {output}")
        if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
            sys.exit(f"transe: --output must be in a writable directory: {output}")
    return options


def train_and_evaluate(options: argparse.Namespace) -> None:
    paths = {name: path for name in ("train", "valid", "test") if (path := getattr(options, name))}
    files = read_splits(list(paths.values()), options.delimiter, options.layout)
    splits = dict(zip(paths, files, strict=True))
    vocabulary = Vocabulary(splits["train"])
    queries = {name: vocabulary.encode_queries(triples) for name, triples in splits.items()}

    torch.set_num_threads(options.threads)
    initial = create_initial_weights(vocabulary, options.dim, options.seed)
    backend = train_on_torch if options.backend == "torch" else train_on_gradshard
    weights = backend(initial, queries["train"], options)
    if weights is None:
        return
    # No distance compares less than NaN, so a NaN would rank first.
    if not (weights.entities.isfinite().all() and weights.relations.isfinite().all()):
        sys.exit("transe: training diverged; reduce --lr")

    if options.output:
        save_vectors(options.output, vocabulary, weights)
    known_answers = group_answers(torch.cat(list(queries.values())))
    for name in ("valid", "test"):
        if name in splits:
            ranks = compute_filtered_ranks(weights, queries[name], known_answers)
            print(f"{name}: {format_metrics(ranks, len(splits[name]))}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        train_and_evaluate(parse_options(arguments))
    except (InputFileError, gs.Error) as error:
        sys.exit(f"transe: {error}")


if __name__ == "__main__":
    main()
