"""An encoder's tokenizer, set up as transformers and sentence-transformers would."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, processors

from hwrt import ModelError
from hwrt.llm.architectures.mpnet import MpNet
from hwrt.llm.encoders.checkpoint import EncoderFolder
from hwrt.llm.encoders.texts import Reader
from hwrt.llm.files import read_text
from hwrt.llm.tokenizer import Tokenizer
from hwrt.llm.tokenizer_files import complete, read_library, read_settings, spelling

_AS_STORED = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""The classes that take tokenizer.json as it is. BERT's own set its normalizer from their config."""
_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_MPNET_TOKENS = {"unk": "[UNK]", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}


def own_context(checkpoint: EncoderFolder) -> int:
    """The length at which sentence-transformers would cut a text."""
    stated = checkpoint.text_settings.max_seq_length
    stated = stated or read_settings(checkpoint.transformer).get("model_max_length")
    most = checkpoint.architecture.most_tokens
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < most else most


def read_vocabulary(checkpoint: EncoderFolder, name: str, context: int) -> tuple[Tokenizer, Reader]:
    folder, architecture = checkpoint.transformer, checkpoint.architecture
    config = read_settings(folder)
    if (folder / "tokenizer.json").exists():
        library = read_library(folder)
    elif (folder / "vocab.txt").exists():
        library = _word_pieces(folder / "vocab.txt", config, isinstance(architecture, MpNet))
    else:
        raise ModelError(f"{folder} has neither tokenizer.json nor vocab.txt, and an encoder needs one")

    normalizer = library.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer) and config.get("tokenizer_class") not in _AS_STORED:
        for key, setting in (
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ):
            if isinstance(config.get(key), bool):
                setattr(normalizer, setting, config[key])
    if checkpoint.text_settings.do_lower_case:
        library.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [normalizer])])

    tokenizer, _ = complete(library, folder, config)
    inputs = config.get("model_input_names")
    has_types = architecture.types > 1 and not (isinstance(inputs, list) and "token_type_ids" not in inputs)
    try:
        return tokenizer, Reader(name, library, context, architecture.vocab_size, has_types)
    except Exception as error:  # The library raises nothing more exact.
        raise ModelError(f"the tokenizer in {folder} cannot encode a pair of texts: {error}") from None


def _word_pieces(path: Path, config: dict[str, Any], is_mpnet: bool) -> tokenizers.Tokenizer:
    """Checkpoints from before tokenizer.json have only the list of their tokens."""
    ids = {token: id for id, token in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    defaults = _MPNET_TOKENS if is_mpnet else _BERT_TOKENS
    named = {role: spelling(config.get(f"{role}_token")) or usual for role, usual in defaults.items()}
    if lacking := [named[role] for role in ("unk", "cls", "sep") if named[role] not in ids]:
        raise ModelError(f"{path} lacks the token {lacking[0]!r}, so it may be damaged or cut short")
    library = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=named["unk"]))
    library.normalizer = normalizers.BertNormalizer()
    library.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    library.decoder = tokenizers.decoders.WordPiece()
    sep, cls = ((named[role], ids[named[role]]) for role in ("sep", "cls"))
    kind = processors.RobertaProcessing if is_mpnet else processors.BertProcessing
    library.post_processor = kind(sep, cls)
    library.add_special_tokens([token for token in named.values() if token in ids])
    return library
