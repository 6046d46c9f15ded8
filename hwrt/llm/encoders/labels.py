"""Turn a classifier's logits into labels, and those of a text's tokens into entities."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

import numpy as np

from hwrt import Array
from hwrt.bricks import Brick
from hwrt.llm.encoders.texts import Text

Aggregation = Literal["none", "simple", "first", "average", "max"]


@dataclass(frozen=True, slots=True)
class Entity:
    """A stretch of a text that a token classifier has given a label."""

    label: str
    score: float
    start: int
    end: int
    text: str
    """The text's own characters from `start` to `end`."""


@dataclass(frozen=True, slots=True)
class Classification:
    """What `Model.classify` returns for one text. A token classifier gives entities in place of a label."""

    label: str | None = None
    """The one with the highest score."""
    score: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """Of every label, in the order of `Model.labels`."""
    entities: list[Entity] = field(default_factory=list)
    """In the order of the text."""
    token_count: int = 0
    """How many tokens the model read for it."""


def activated(logits: Array, activation: Brick | None) -> Array:
    if activation is None:
        return logits
    scores: Array = activation.reference(logits.astype(np.float64)).astype(np.float32)
    return scores


def label_texts(scores: Array, labels: Sequence[str], token_counts: Sequence[int]) -> list[Classification]:
    results = []
    for row, best, count in zip(scores, scores.argmax(1).tolist(), token_counts, strict=True):
        by_label = dict(zip(labels, row.tolist(), strict=True))
        results.append(Classification(labels[best], by_label[labels[best]], by_label, token_count=count))
    return results


@dataclass(frozen=True)
class EntityFinder:
    """Groups labelled tokens as the `aggregation_strategy` of transformers' token-classification does."""

    labels: Sequence[str]
    activation: Brick | None
    aggregation: Aggregation
    ignored: Collection[str]

    def find(
        self, given: Sequence[str], texts: Sequence[Text], logits: Sequence[Array]
    ) -> list[Classification]:
        """`texts` are the windows of the `given` texts, each with the `logits` of its rows."""
        windows = [(text.window, rows) for text, rows in zip(texts, logits, strict=True) if text.window]
        results = []
        for index, group in groupby(windows, lambda each: each[0].text):
            own = list(group)
            scores = np.concatenate([activated(rows[window.rows], self.activation) for window, rows in own])
            offsets = np.concatenate([window.offsets for window, _ in own])
            continues = np.concatenate([window.continues for window, _ in own])
            entities = [
                Entity(label, score, start, end, given[index][start:end])
                for label, score, start, end in self._spans(scores, offsets, continues)
                if label not in self.ignored
            ]
            results.append(Classification(entities=entities, token_count=sum(len(rows) for _, rows in own)))
        return results

    def _spans(
        self, scores: Array, offsets: Array, continues: Array
    ) -> Iterator[tuple[str, float, int, int]]:
        if not len(scores):
            return
        if self.aggregation not in ("none", "simple"):
            scores, offsets = self._by_word(scores, offsets, continues)
        names, best = [self.labels[id] for id in scores.argmax(1).tolist()], scores.max(1).tolist()
        starts, ends = offsets.T.tolist()
        if self.aggregation == "none":
            yield from zip(names, best, starts, ends, strict=True)
            return
        tags = [name[2:] if name.startswith(("B-", "I-")) else name for name in names]
        firsts = [at for at in range(1, len(names)) if tags[at] != tags[at - 1] or names[at].startswith("B-")]
        for first, end in pairwise([0, *firsts, len(names)]):
            mean = sum(best[first:end]) / (end - first)
            yield names[first].split("-", 1)[-1], mean, starts[first], ends[end - 1]

    def _by_word(self, scores: Array, offsets: Array, continues: Array) -> tuple[Array, Array]:
        firsts = np.append(0, np.flatnonzero(~continues[1:]) + 1)
        ends = np.append(firsts[1:], len(scores))
        spans = np.column_stack([offsets[firsts, 0], offsets[ends - 1, 1]])
        if self.aggregation == "average":
            return np.add.reduceat(scores, firsts) / (ends - firsts)[:, None], spans
        if self.aggregation == "max":
            best = scores.max(1)
            firsts = firsts + [best[first:end].argmax() for first, end in zip(firsts, ends, strict=True)]
        return scores[firsts], spans
