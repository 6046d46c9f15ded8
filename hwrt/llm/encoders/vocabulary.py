"""The tokenizer in an encoder's folder, set up as sentence-transformers would."""

from tokenizers import normalizers, processors

from hwrt.llm.text import tokenizer_classes as classes
from hwrt.llm.text.tokenizer_classes import steps_of
from hwrt.llm.text.tokenizer_config import TokenizerSettings
from hwrt.llm.text.tokenizer_files import LoadedTokenizer, choose_class, load_tokenizer


def load_for_encoder(settings: TokenizerSettings, lowercases: bool) -> LoadedTokenizer:
    loaded = load_tokenizer(settings)
    library, stored = loaded.library, loaded.library.normalizer
    if lowercases and not steps_of(stored, normalizers.Lowercase):
        library.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps_of(stored)])
    if choose_class(settings) is classes.Roberta and library.post_processor:
        # Its tokens' offsets leave out the space before a word.
        trim = processors.ByteLevel(
            add_prefix_space=bool(settings.config.add_prefix_space), trim_offsets=True
        )
        library.post_processor = processors.Sequence([trim, library.post_processor])
    return loaded


def special_tokens(settings: TokenizerSettings) -> dict[str, str]:
    """Return the spelling of each special token by its role, such as `unk_token`."""
    return {role: token.content for role, token in choose_class(settings)(settings).named.items()}
