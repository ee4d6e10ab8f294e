"""The word2vec example against gensim: time for three epochs on two cores, and word similarity."""

import argparse
import gzip
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec
from gensim.test.utils import datapath

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe")
WORDS_PER_SENTENCE = 1000
SIMILARITY_DATASETS = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt"}


def split_for_gensim(corpus, path):
    """Writes the example's tokens in the line format that gensim reads fastest. Not timed."""
    words = re.findall(r"\w+", gzip.open(corpus).read().decode(errors="replace").lower())
    with path.open("w") as file:
        for first in range(0, len(words), WORDS_PER_SENTENCE):
            print(*words[first : first + WORDS_PER_SENTENCE], file=file)


def train_gensim(sentences, output, seed):
    settings = {"vector_size": 64, "window": 5, "negative": 5, "sample": 1e-4, "min_count": 5}
    model = Word2Vec(corpus_file=str(sentences), sg=1, epochs=3, workers=2, seed=seed, **settings)
    model.wv.save_word2vec_format(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", required=True)
    parser.add_argument("--corpus", required=True, help="gzipped text")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        sentences, output = Path(directory, "sentences.txt"), f"{directory}/vectors.txt"
        split_for_gensim(options.corpus, sentences)

        def make_example_trainer(*launcher):
            command = [*launcher, options.program, "--corpus", options.corpus, "--output", output]
            return lambda seed: subprocess.run(
                [*command, "--seed", str(seed)], check=True, capture_output=True
            )

        trainers = {
            "gensim, 2 threads": lambda seed: train_gensim(sentences, output, seed),
            "`word2vec`, 2 threads": make_example_trainer(),
            "`mpirun -np 2 word2vec`": make_example_trainer(*MPIRUN, "-np", "2"),
        }
        results = {name: [] for name in trainers}
        for seed in range(1, options.seeds + 1):
            for name, train in trainers.items():
                start = time.perf_counter()
                train(seed)
                seconds = time.perf_counter() - start
                vectors = KeyedVectors.load_word2vec_format(output)
                scores = [
                    vectors.evaluate_word_pairs(datapath(f))[1][0]
                    for f in SIMILARITY_DATASETS.values()
                ]
                results[name].append([seconds, *scores])

    median_results = {
        name: [*map(statistics.median, zip(*r, strict=True))] for name, r in results.items()
    }
    gensim_seconds = median_results["gensim, 2 threads"][0]
    print("\n| Three epochs | Share of gensim's time | " + " | ".join(SIMILARITY_DATASETS) + " |")
    print("|---" * (2 + len(SIMILARITY_DATASETS)) + "|")
    for name, (seconds, *scores) in median_results.items():
        cells = [name, f"{seconds / gensim_seconds:.2f} ({seconds:.1f} s)"]
        print("| " + " | ".join(cells + [f"{score:.3f}" for score in scores]) + " |")


if __name__ == "__main__":
    main()
