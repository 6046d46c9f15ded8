"""An encoder's tokenizer, set up as sentence-transformers would."""

from tokenizers import normalizers

from hwrt import ModelError
from hwrt.llm.encoders.checkpoint import EncoderFolder
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.text.tokenizer import Tokenizer
from hwrt.llm.text.tokenizer_classes import steps_of
from hwrt.llm.text.tokenizer_files import load_tokenizer


def own_context(checkpoint: EncoderFolder) -> int:
    """Return the length at which sentence-transformers would cut a text."""
    config, most = checkpoint.tokenizer_settings.config, checkpoint.architecture.most_tokens
    stated = config.model_max_length or config.max_len or most
    return int(stated) if 1 <= stated < most else most


def read_vocabulary(checkpoint: EncoderFolder, name: str, context: int) -> tuple[Tokenizer, Reader]:
    architecture = checkpoint.architecture
    loaded = load_tokenizer(checkpoint.tokenizer_settings)
    stored = loaded.library.normalizer
    if checkpoint.text_settings.do_lower_case and not steps_of(stored, normalizers.Lowercase):
        loaded.library.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps_of(stored)])
    try:
        reader = Reader(
            name,
            loaded.library,
            context,
            architecture.vocab_size,
            has_types=architecture.types > 1 and loaded.has_token_types,
            truncates_left=loaded.truncates_left,
        )
    except Exception as error:  # The library raises nothing more exact.
        raise ModelError(
            f"the tokenizer in {checkpoint.transformer} cannot encode a pair of texts: {error}"
        ) from None
    return loaded.tokenizer, reader
