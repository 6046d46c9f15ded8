"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the id of the padding token."""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from hwrt import Array
from hwrt.llm.architectures.encoders.bert import Bert, Classifier


class Roberta(Bert):
    """The RoBERTa encoder."""

    prefix: ClassVar[str] = "roberta."
    classifier: ClassVar[Classifier] = Classifier("classifier.dense", second="classifier.out_proj")

    vocab_size: PositiveInt = 50265
    pad_token_id: NonNegativeInt = 1

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, tokens: Array, places: Array) -> Array:
        """Return each row's position. A padding token that a text spells takes no position."""
        counts = tokens != self.pad_token_id
        before = np.cumsum(counts) - counts
        in_text = before - before[np.arange(len(tokens)) - places]
        return np.where(counts, in_text + 1, 0) + self.pad_token_id


class XlmRoberta(Roberta):
    """The XLM-RoBERTa encoder."""

    vocab_size: PositiveInt = 30522
