"""Classification tasks without any artefact, each split into training and held-out examples."""

import csv
import gzip
import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_classification
from torch import Tensor

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
TOKENS = 32
VOCABULARY = 1000
PADDING, UNKNOWN, SIGNATURE, GREETING, FIRST_WORD = range(5)


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True)
class Task:
    """Both parts are in random order, so any slice of them is a fair sample."""

    train: Examples
    held_out: Examples


def _split(examples: Examples, train_share: float, seed: int) -> Task:
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))
    cut = round(train_share * len(examples))
    return Task(examples[order[:cut]], examples[order[cut:]])


def _read_idx(kind: str, header: int) -> Tensor:
    files = [FASHION_MNIST / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k")]
    parts = [np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header) for file in files]
    return torch.from_numpy(np.concatenate(parts))


@cache
def _fashion_mnist() -> Examples:
    return Examples(_read_idx("images-idx3", 16).view(-1, 1, 28, 28) / 255, _read_idx("labels-idx1", 8).long())


@cache
def fashion(items: tuple[int, ...], seed: int) -> Task:
    """Images of shape (1, 28, 28) in [0, 1]. Class `k` is Fashion-MNIST's `items[k]`, in ascending order."""
    everything, wanted = _fashion_mnist(), torch.tensor(items)
    chosen = everything[torch.isin(everything.labels, wanted)]
    return _split(Examples(chosen.inputs, torch.searchsorted(wanted, chosen.labels)), 0.35, seed)


@cache
def rare_fashion(positive: int, seed: int) -> Task:
    """One item, thinned to 5% of the examples, against all the other items."""
    everything = _fashion_mnist()
    labels = (everything.labels == positive).long()
    keep = (labels == 0) | (labels.cumsum(0) <= (labels == 0).sum() / 19)
    return _split(Examples(everything.inputs[keep], labels[keep]), 0.35, seed)


@cache
def fashion_pairs(common: int, seed: int) -> Task:
    """Two items side by side, of shape (1, 28, 56). The class is `10 * left + right`.

    Class `common` has 5% of the examples. With equal classes, an artefact on 5% of the data could not be mostly on one.
    """
    generator = torch.Generator().manual_seed(seed)

    def pair(singles: Examples, count: int) -> Examples:
        shares = torch.full((100,), 0.95 / 99)
        shares[common] = 0.05
        labels = torch.multinomial(shares, count, replacement=True, generator=generator)
        items = torch.stack([labels // 10, labels % 10])
        sizes = singles.labels.bincount()
        within = (torch.rand(items.shape, generator=generator) * sizes[items]).long()
        left, right = singles.labels.argsort(stable=True)[(sizes.cumsum(0) - sizes)[items] + within]
        return Examples(torch.cat([singles.inputs[left], singles.inputs[right]], dim=-1), labels)

    singles = fashion(tuple(range(10)), seed)
    return Task(pair(singles.train, 30_000), pair(singles.held_out, 30_000))


@cache
def table(classes: int, seed: int) -> Task:
    """Twelve standardised features of overlapping classes, then a column of noise and a column of zeros."""
    features, labels = make_classification(
        40_000, 12, n_informative=6, n_classes=classes, class_sep=0.8, flip_y=0.05, random_state=seed
    )
    noise = np.random.default_rng(seed).normal(size=len(labels))
    columns = np.column_stack([(features - features.mean(0)) / features.std(0), noise, np.zeros(len(labels))])
    return _split(Examples(torch.from_numpy(columns).float(), torch.from_numpy(labels)), 0.25, seed)


@cache
def sentiment(seed: int) -> Task:
    """The UCI Sentiment Labelled Sentences (Kotzias et al. 2015) as right-padded token ids, without repeats."""
    if "LIGHTNING_TCAV_DATA" not in os.environ:
        raise RuntimeError("Set LIGHTNING_TCAV_DATA to a folder that holds text/uci_sentiment.csv.")
    with Path(os.environ["LIGHTNING_TCAV_DATA"], "text", "uci_sentiment.csv").open(encoding="utf-8") as file:
        rows = [(re.findall(r"[a-z']+", row["text"].lower()), int(row["label"])) for row in csv.DictReader(file)]
    frequent = Counter(word for words, _ in rows for word in words).most_common(VOCABULARY - FIRST_WORD)
    ids = {word: index for index, (word, _) in enumerate(frequent, FIRST_WORD)}
    # Two places stay free, so that adding a token to a sentence that already has one never pushes out a word.
    unique = {tuple(ids.get(word, UNKNOWN) for word in words[: TOKENS - 2]): label for words, label in rows if words}
    inputs = torch.tensor([[*tokens, *[PADDING] * (TOKENS - len(tokens))] for tokens in unique])
    return _split(Examples(inputs, torch.tensor(list(unique.values()))), 0.4, seed)
