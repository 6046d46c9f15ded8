"""What each `tokenizer_class` of transformers does with a vocabulary.

Most classes take the vocabulary from tokenizer.json and set up the steps around it themselves, from the keys
of tokenizer_config.json. Unlike in transformers 5, a further step in tokenizer.json is kept, since the model
was trained with it: SmolLM2 names GPT-2's class, but splits off digits first.
"""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from hwrt import ModelError
from hwrt.llm.text import tokenizer_vocabularies as vocabularies
from hwrt.llm.text.tokenizer_config import ROLES, Token, TokenizerSettings
from hwrt.llm.text.tokenizer_vocabularies import Vocabulary

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_WORDS = _QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_FURTHER_NORMALIZERS = (normalizers.NFC, normalizers.NFKC, normalizers.Nmt)
_FURTHER_SPLITS = (
    pre_tokenizers.Digits,
    pre_tokenizers.Punctuation,
    pre_tokenizers.Split,
    pre_tokenizers.UnicodeScripts,
)
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>"} | {
    role: f"<{role}>" for role in ("unk", "pad", "mask")
}


class AsStored:
    """Takes tokenizer.json as it is. The other classes override what they do differently."""

    model: ClassVar[type[models.Model]] = models.Model
    default_tokens: ClassVar[Mapping[str, str]] = {}
    default_extra_tokens: ClassVar[tuple[str, ...]] = ()
    old_files: ClassVar[tuple[str, ...]] = ()
    """The files that hold the vocabulary where there is no tokenizer.json."""
    mask_takes_space: ClassVar[bool] = False
    takes_stored_pad: ClassVar[bool] = True
    """Whether the padding in tokenizer.json names the `pad_token` if neither the files nor the class do."""
    has_token_types: ClassVar[bool] = False
    """Whether the model is told which text of a pair each token belongs to."""

    def __init__(self, settings: TokenizerSettings) -> None:
        self.settings, self.config = settings, settings.config
        defaults = {f"{role}_token": Token.model_validate(text) for role, text in self.default_tokens.items()}
        named = dict.fromkeys(ROLES) | defaults | dict(settings.named)
        self.named: dict[str, Token] = {role: token for role, token in named.items() if token}
        if self.mask_takes_space and (mask := self.named.get("mask_token")) and mask.is_plain:
            self.named["mask_token"] = mask.model_copy(update={"lstrip": True})

    @classmethod
    def fits(cls, stored: tokenizers.Tokenizer) -> bool:
        """Whether tokenizer.json has this class's kind of vocabulary."""
        return isinstance(stored.model, cls.model)

    def read_old_layout(self) -> Vocabulary:
        raise NotImplementedError

    def build(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        """Return the whole tokenizer, with its added tokens and without truncation or padding."""
        stored = vocabulary.library
        if stored.padding and self.takes_stored_pad and "pad_token" not in self.settings.named:
            self.named.setdefault("pad_token", Token.model_validate(stored.padding["pad_token"]))
        library = self.assemble(vocabulary)
        if library is not stored:
            self.keep_further_steps(library, stored)
        self.add_tokens(library, vocabulary)
        if post_processor := self.post_processor(library):
            library.post_processor = post_processor
        library.encode_special_tokens = self.config.split_special_tokens
        return library

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        """Return the model, with its normalizer, pre-tokenizer and decoder."""
        return vocabulary.library

    def keep_further_steps(self, library: tokenizers.Tokenizer, stored: tokenizers.Tokenizer) -> None:
        """Put the stored steps that no key overrules back around the class's own."""
        lowercase = () if self.config.do_lower_case is False else (normalizers.Lowercase,)
        own = steps_of(library.normalizer)
        further = steps_of(stored.normalizer, *_FURTHER_NORMALIZERS, *lowercase)
        if further := [step for step in further if type(step) not in map(type, own)]:
            library.normalizer = normalizers.Sequence([*further, *own])
        if splits := steps_of(stored.pre_tokenizer, *_FURTHER_SPLITS):
            steps = steps_of(stored.pre_tokenizer)
            at = next((at for at, step in enumerate(steps) if not isinstance(step, _FURTHER_SPLITS)), 0)
            splits[at:at] = steps_of(library.pre_tokenizer)
            library.pre_tokenizer = pre_tokenizers.Sequence(splits)

    def add_tokens(self, library: tokenizers.Tokenizer, vocabulary: Vocabulary) -> None:
        """Add the listed tokens in the order of their ids, and then the special ones that no list has."""
        listed = {id: token.for_library() for id, token in self.settings.added.items()}
        if self.config.added_tokens_decoder is None:
            listed |= vocabulary.library.get_added_tokens_decoder()
        tokens = [listed[id] for id in sorted(listed)]
        named = {token.content for token in self.named.values()}
        present = {repr(token) for token in library.get_added_tokens_decoder().values()}
        tokens = [token for token in tokens if repr(token) not in present]
        known = {token.content for token in (*tokens, *library.get_added_tokens_decoder().values())}
        special = [*(token.as_special() for token in self.named.values()), *self.extra_tokens(vocabulary)]
        for token in tokens:
            token.special = token.special or token.content in named
        library.add_tokens(
            [*tokens, *(token.for_library() for token in special if token.content not in known)]
        )

    def extra_tokens(self, vocabulary: Vocabulary) -> list[Token]:
        """Return the special tokens that have no role."""
        lists = (self.settings.extra, vocabulary.own_tokens, self.settings.fallback_extra)
        defaults = [Token.model_validate(text) for text in self.default_extra_tokens]
        return next((tokens for tokens in lists if tokens is not None), defaults)

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor | None:
        """Return what puts special tokens around a text, or None to keep the one of tokenizer.json."""
        bos, eos = self.config.add_bos_token, self.config.add_eos_token
        is_stated = bos is not None or eos is not None
        return self.bos_and_eos(library, bos, eos) if is_stated or not library.post_processor else None

    def bos_and_eos(
        self, library: tokenizers.Tokenizer, adds_bos: bool | None, adds_eos: bool | None
    ) -> processors.PostProcessor:
        before = ["bos"] if adds_bos and "bos_token" in self.named else []
        after = ["eos"] if adds_eos and "eos_token" in self.named else []
        second = " ".join(f"{part}:1" for part in (*before, "$B", *after))
        return self.template(library, " ".join([*before, "$A", *after]), second)

    def template(self, library: tokenizers.Tokenizer, first: str, second: str) -> processors.PostProcessor:
        """Build a post-processor.

        `first` frames a text, and `second` follows it in a pair. Both name special tokens by role.
        """
        pair = f"{first} {second}"
        roles = {part.partition(":")[0] for part in pair.split() if not part.startswith("$")}
        ids = [(role, library.token_to_id(self.spelling(role))) for role in sorted(roles)]
        return processors.TemplateProcessing(first, pair, ids)

    def spelling(self, role: str) -> str:
        token = self.named.get(f"{role}_token")
        if not (token and token.content):
            raise ModelError(f"the tokenizer in {self.settings.folder} needs a {role}_token, but has none")
        return token.content

    def prefixes_space(self, default: bool) -> bool:
        return default if self.config.add_prefix_space is None else self.config.add_prefix_space

    def lowercases(self, default: bool) -> bool:
        return default if self.config.do_lower_case is None else self.config.do_lower_case


def _around(vocabulary: Vocabulary, **options: Any) -> tokenizers.Tokenizer:
    """Return a tokenizer with only the stored one's model, with these options, and its post-processor."""
    model = vocabulary.library.model
    if isinstance(model, models.BPE):
        off = {
            "dropout": None,
            "unk_token": None,
            "end_of_word_suffix": None,
            "continuing_subword_prefix": None,
        }
        options = off | dict.fromkeys(("fuse_unk", "byte_fallback"), False) | options
    for name, value in options.items():
        setattr(model, name, value)
    library = tokenizers.Tokenizer(model)
    library.post_processor = vocabulary.library.post_processor
    return library


def steps_of(component: Any, *kinds: type) -> list[Any]:
    """Return the steps of a normalizer or a pre-tokenizer, or only those of these kinds."""
    if isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence):
        return [step for part in cast(Any, component) for step in steps_of(part, *kinds)]
    return [component] if component is not None and isinstance(component, kinds or object) else []


def _character_map(vocabulary: Vocabulary) -> list[normalizers.Normalizer]:
    """SentencePiece's own normalizer, if the stored tokenizer has one."""
    return steps_of(vocabulary.library.normalizer, normalizers.Precompiled)[:1]


def _piece_decoder(strips_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strips_space else steps)


class Llama(AsStored):
    model = models.BPE
    default_tokens: ClassVar[Mapping[str, str]] = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
    old_files = ("tokenizer.model",)

    @classmethod
    def fits(cls, stored: tokenizers.Tokenizer) -> bool:
        """DeepSeek's and other byte-level tokenizers name this class too."""
        steps = (stored.normalizer, stored.pre_tokenizer, stored.post_processor, stored.decoder)
        return super().fits(stored) and not any(s and b'"ByteLevel"' in s.__getstate__() for s in steps)

    def read_old_layout(self) -> Vocabulary:
        return vocabularies.read_llama_pieces(self.settings.folder / self.old_files[0])

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library, has_prefix = (
            _around(vocabulary, fuse_unk=True, byte_fallback=True),
            self.prefixes_space(True),
        )
        # With `legacy`, the text after each special token starts with a space too.
        scheme = ("always" if self.config.legacy else "first") if has_prefix else "never"
        library.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        library.decoder = _piece_decoder(has_prefix)
        return library


class CodeLlama(Llama):
    default_tokens: ClassVar[Mapping[str, str]] = {
        **Llama.default_tokens,
        **{role: f"▁<{role[:3].upper()}>" for role in ("prefix", "middle", "suffix", "eot")},
        "fill": "<FILL_ME>",
    }

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = _around(vocabulary, fuse_unk=True, byte_fallback=True, unk_token=self.spelling("unk"))
        scheme = "first" if self.prefixes_space(True) else "never"
        library.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        library.decoder = _piece_decoder(True)
        return library

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.bos_and_eos(library, self.config.add_bos_token is not False, self.config.add_eos_token)


class Gemma(AsStored):
    model = models.BPE
    default_tokens: ClassVar[Mapping[str, str]] = {r: f"<{r}>" for r in ("unk", "bos", "eos", "pad", "mask")}

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = _around(vocabulary, fuse_unk=True, byte_fallback=True, unk_token=self.spelling("unk"))
        library.normalizer, library.decoder = normalizers.Replace(" ", _SPACE), _piece_decoder(False)
        return library


class Gpt2(AsStored):
    model = models.BPE
    default_tokens: ClassVar[Mapping[str, str]] = dict.fromkeys(("unk", "bos", "eos"), "<|endoftext|>")
    old_files = ("vocab.json", "merges.txt")
    takes_stored_pad = False

    def read_old_layout(self) -> Vocabulary:
        return vocabularies.read_byte_pairs(*(self.settings.folder / name for name in self.old_files))

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = _around(vocabulary)
        stored = vocabulary.library.pre_tokenizer
        to_bytes = steps_of(stored, pre_tokenizers.ByteLevel)
        if to_bytes and steps_of(stored, *_FURTHER_SPLITS):  # Those splits may replace the usual words.
            to_bytes[0].add_prefix_space = self.prefixes_space(to_bytes[0].add_prefix_space)
            library.pre_tokenizer = to_bytes[0]
        else:
            library.pre_tokenizer = self.usual_words()
        library.decoder = decoders.ByteLevel()
        return library

    def usual_words(self) -> pre_tokenizers.PreTokenizer:
        return pre_tokenizers.ByteLevel(add_prefix_space=self.prefixes_space(False))


class GptNeoX(Gpt2):
    default_tokens: ClassVar[Mapping[str, str]] = {**Gpt2.default_tokens, "pad": "<|padding|>"}

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = super().assemble(vocabulary)
        library.normalizer = normalizers.NFC()
        return library

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.bos_and_eos(library, self.config.add_bos_token, self.config.add_eos_token)


class _Qwen(Gpt2):
    default_tokens: ClassVar[Mapping[str, str]] = dict.fromkeys(("unk", "eos", "pad"), "<|endoftext|>")
    words: ClassVar[str]

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = super().assemble(vocabulary)
        library.normalizer = normalizers.NFC()
        return library

    def usual_words(self) -> pre_tokenizers.PreTokenizer:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=self.prefixes_space(False), use_regex=False)
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(self.words), "isolated"), to_bytes])


class Qwen35(_Qwen):
    words = _QWEN35_WORDS

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        """A model that Qwen2's class saved has that one's words, which it was not trained with."""
        splits = steps_of(vocabulary.library.pre_tokenizer, pre_tokenizers.Split)
        if [json.loads(split.__getstate__())["pattern"] for split in splits] == [{"Regex": _QWEN_WORDS}]:
            vocabulary.library.pre_tokenizer = None
        return super().assemble(vocabulary)


class Qwen2(_Qwen):
    words = _QWEN_WORDS

    def add_tokens(self, library: tokenizers.Tokenizer, vocabulary: Vocabulary) -> None:
        """Each special token is added again with the default flags, whatever the files give it."""
        super().add_tokens(library, vocabulary)
        special = (*self.named.values(), *self.extra_tokens(vocabulary))
        library.add_tokens([Token.model_validate(token.content).for_library() for token in special])


class Roberta(Gpt2):
    default_tokens = _ROBERTA_TOKENS

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.template(library, "cls $A sep", "sep $B sep")


class Bert(AsStored):
    model = models.WordPiece
    default_tokens: ClassVar[Mapping[str, str]] = _BERT_TOKENS
    old_files = ("vocab.txt",)
    has_token_types = True

    def read_old_layout(self) -> Vocabulary:
        vocabulary = vocabularies.read_word_pieces(self.settings.folder / self.old_files[0])
        added = {token.content for token in self.settings.added.values()}
        for text in map(self.spelling, ("unk", "cls", "sep")):
            if vocabulary.library.token_to_id(text) is None and text not in added:
                raise ModelError(
                    f"{vocabulary.path} lacks the token {text!r}, so it may be damaged or cut short"
                )
        return vocabulary

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = _around(
            vocabulary,
            unk_token=self.spelling("unk"),
            continuing_subword_prefix="##",
            max_input_chars_per_word=100,
        )
        library.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=self.config.tokenize_chinese_chars,
            strip_accents=self.config.strip_accents,
            lowercase=self.lowercases(True),
        )
        library.pre_tokenizer, library.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return library

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.template(library, "cls $A sep", "$B:1 sep:1")


class DistilBert(Bert):
    has_token_types = False


class MpNet(Bert):
    default_tokens: ClassVar[Mapping[str, str]] = _ROBERTA_TOKENS | {"unk": "[UNK]"}
    mask_takes_space = True
    has_token_types = False

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.template(library, "cls $A sep", "sep $B sep")


class Herbert(AsStored):
    model = models.BPE
    default_tokens: ClassVar[Mapping[str, str]] = {role: _ROBERTA_TOKENS[role] for role in _BERT_TOKENS}

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library = _around(vocabulary, unk_token=self.spelling("unk"), end_of_word_suffix="</w>")
        library.normalizer = normalizers.BertNormalizer(strip_accents=False, lowercase=False)
        library.pre_tokenizer, library.decoder = (
            pre_tokenizers.BertPreTokenizer(),
            decoders.BPEDecoder("</w>"),
        )
        return library

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.template(library, "cls $A sep", "$B:1 sep:1")


class XlmRoberta(AsStored):
    model = models.Unigram
    default_tokens: ClassVar[Mapping[str, str]] = _ROBERTA_TOKENS
    old_files: ClassVar[tuple[str, ...]] = ("sentencepiece.bpe.model",)

    def read_old_layout(self) -> Vocabulary:
        *first, last = map(self.spelling, ("bos", "pad", "eos", "unk", "mask"))
        return vocabularies.read_fairseq_pieces(self.settings.folder / self.old_files[0], first, last)

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library, scheme = _around(vocabulary), "always" if self.prefixes_space(True) else "never"
        library.normalizer = normalizers.Sequence([*self.first_normalizers(), *_character_map(vocabulary)])
        library.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
        )
        library.decoder = decoders.Metaspace(_SPACE, scheme)
        return library

    def first_normalizers(self) -> list[normalizers.Normalizer]:
        return []

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor | None:
        return self.template(library, "bos $A eos", "eos $B eos")


class Camembert(XlmRoberta):
    default_extra_tokens = ("<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")
    old_files = ()
    mask_takes_space = True


class Albert(XlmRoberta):
    default_tokens = _BERT_TOKENS | {"bos": "[CLS]", "eos": "[SEP]", "unk": "<unk>", "pad": "<pad>"}
    old_files = ()

    def first_normalizers(self) -> list[normalizers.Normalizer]:
        quotes = [normalizers.Replace(pair, '"') for pair in ("``", "''")]
        accents = [] if self.config.keep_accents else [normalizers.NFKD(), normalizers.StripAccents()]
        return [*quotes, *accents, *([normalizers.Lowercase()] if self.lowercases(True) else [])]

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor | None:
        return None if library.post_processor else self.template(library, "cls $A sep", "$B:1 sep:1")


class DebertaV2(AsStored):
    model = models.Unigram
    default_tokens: ClassVar[Mapping[str, str]] = _BERT_TOKENS | {"bos": "[CLS]", "eos": "[SEP]"}
    old_files = ("spm.model",)
    has_token_types = True

    def read_old_layout(self) -> Vocabulary:
        return vocabularies.read_unigram_pieces(self.settings.folder / self.old_files[0])

    def assemble(self, vocabulary: Vocabulary) -> tokenizers.Tokenizer:
        library, scheme = _around(vocabulary), "always" if self.prefixes_space(True) else "first"
        steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if self.lowercases(False) else []
        trim = normalizers.Strip(left=False, right=True)
        if character_map := _character_map(vocabulary):
            steps += [*character_map, trim, normalizers.Replace(Regex(" {2,}"), " ")]
        else:
            steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
        punctuation = [pre_tokenizers.Punctuation()] if self.config.split_by_punct else []
        library.normalizer, library.decoder = normalizers.Sequence(steps), decoders.Metaspace(_SPACE, scheme)
        library.pre_tokenizer = pre_tokenizers.Sequence(
            [*punctuation, pre_tokenizers.Metaspace(_SPACE, scheme)]
        )
        return library

    def post_processor(self, library: tokenizers.Tokenizer) -> processors.PostProcessor:
        return self.template(library, "cls $A sep", "$B:1 sep:1")


_FAMILIES: dict[str, type[AsStored]] = {
    "PreTrained Bloom": AsStored,
    "Llama": Llama,
    "CodeLlama": CodeLlama,
    "Gemma": Gemma,
    "GPT2": Gpt2,
    "GPTNeoX": GptNeoX,
    "Qwen2": Qwen2,
    "Qwen3_5": Qwen35,
    "Bert Electra LayoutLM MobileBert SqueezeBert": Bert,
    "DistilBert": DistilBert,
    "MPNet": MpNet,
    "Roberta Bart Longformer": Roberta,
    "XLMRoberta": XlmRoberta,
    "Camembert": Camembert,
    "Herbert": Herbert,
    "Albert": Albert,
    "DebertaV2": DebertaV2,
}
CLASSES = {f"{name}Tokenizer": kind for names, kind in _FAMILIES.items() for name in names.split()}
"""By `tokenizer_class`, without the ending Fast."""
CLASSES["TokenizersBackend"] = AsStored
