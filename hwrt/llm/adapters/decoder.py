"""A decoder with an adapter merged into it."""

from functools import partial
from pathlib import Path

from hwrt.llm.adapters.adapter import Adapter
from hwrt.llm.adapters.layout import arrange_for_decoder
from hwrt.llm.adapters.merging import Tensors, merge, require_fit, stand_ins
from hwrt.llm.architectures.base import EMBEDDING, HEAD
from hwrt.llm.checkpoints.checkpoint import GENERATION_CONFIG, eos_tokens_in, read_generation_config
from hwrt.llm.checkpoints.stored import Checkpoint
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_config import read_settings
from hwrt.llm.text.tokenizer_files import find_template, has_tokenizer, load_tokenizer


class AdaptedDecoder(Checkpoint):
    """A decoder's files in any format, and an adapter. Opening it checks that the adapter fits."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter, self.path, self.described_by = base, adapter, base.path, base.described_by
        self.architecture, self.generation = base.architecture, base.generation
        self._arrange = partial(arrange_for_decoder, base.architecture)
        # Tokens that were added for the training come with a longer embedding and head.
        if table := self._arrange(adapter.replaced | adapter.copies).get(EMBEDDING):
            self.architecture = self.architecture.model_copy(update={"vocab_size": table.shape[0]})
        if (path := adapter.folder / GENERATION_CONFIG).exists():
            self.generation = read_generation_config(path, self.architecture.vocab_size)
        before = stand_ins(self.path, dict(base.weight_shapes()))
        if self.architecture.tie_word_embeddings:
            before[HEAD] = before[EMBEDDING]
        require_fit(before, dict(self.weight_shapes()), adapter, self._arrange, self.path)

    def files(self) -> list[Path]:
        return [*self._base.files(), *self._adapter.files()]

    def check_index(self) -> None:
        self._base.check_index()

    def list_tensors(self) -> Tensors:
        return merge(self._base.tie(self._base.list_tensors()), self._adapter, self._arrange, self.path)

    def tie(self, stored: Tensors) -> Tensors:
        """`list_tensors` has tied what the adapter leaves tied."""
        return stored

    def spelling(self, name: str) -> str:
        return self._base.spelling(name)

    def read_vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        """An adapter's tokenizer and chat template replace the model's. Its EOS also ends an answer."""
        (tokenizer, endings), folder = self._base.read_vocabulary(), self._adapter.folder
        if folder == self.path:
            return tokenizer, endings
        settings = read_settings(folder, model=self.path)
        source, path = find_template(settings)
        if has_tokenizer(folder):
            if tokenizer and not source:
                source, path = tokenizer.template.source, tokenizer.template.path
            loaded = load_tokenizer(settings)
            tokenizer, endings = loaded.tokenizer, endings.union([] if loaded.eos is None else [loaded.eos])
        if tokenizer and source:
            tokenizer = tokenizer.with_template(source, path)
        return tokenizer, endings.union(eos_tokens_in(folder / GENERATION_CONFIG))
