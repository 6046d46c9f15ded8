"""A folder's tokenizer is the one that transformers builds for its model type and class."""

import pytest
from tokenizers import Regex, models, pre_tokenizers

import hwrt
from hwrt.llm.text.tokenizer_config import read_settings
from hwrt.llm.text.tokenizer_files import load_tokenizer, read_tokenizer
from support.encoders import write_json
from support.tokenizer_folders import CHAT, TEXTS, tiny_library, write_folder, write_random_folder

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def with_words(pattern):
    library = tiny_library("bytes")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes]
    )
    return library


def assert_same_ids(folder, description=""):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(read_settings(folder)), AutoTokenizer.from_pretrained(folder)
    assert list(map(ours.tokenizer.encode, TEXTS)) == theirs(TEXTS)["input_ids"], description
    pairs = [ours.library.encode(text, "a").ids for text in TEXTS]
    assert pairs == theirs(TEXTS, ["a"] * len(TEXTS))["input_ids"], description


@pytest.mark.slow
@pytest.mark.sample(6)
@pytest.mark.parametrize("first", range(0, 768, 64))
def test_text_gets_the_ids_of_transformers(tmp_path, first):
    for seed in range(first, first + 64):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            assert_same_ids(folder, write_random_folder(folder, seed))
        except hwrt.ModelError as error:
            assert "sets add_prefix_space, but" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5", "qwen3_5_moe"])
def test_qwen_gets_its_own_words_whatever_class_saved_it(tmp_path, model_type):
    library = with_words(QWEN2_WORDS)
    assert_same_ids(
        write_folder(tmp_path, "bytes", model_type, library, tokenizer_class="LlamaTokenizerFast")
    )


@pytest.mark.slow
def test_mistrals_words_are_corrected_if_its_config_asks(tmp_path):
    library = with_words(r"\S")
    words = [*library.get_vocab(), *(f"<{number}>" for number in range(100_000))]
    library.model = models.BPE({word: id for id, word in enumerate(words)}, [("c", "a"), ("1", "2")])
    assert_same_ids(write_folder(tmp_path, "bytes", "mistral", library, fix_mistral_regex=True))


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize(
    "content",
    ["{{ m.content }}", "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"],
)
def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path, file, content):
    write_folder(tmp_path, "pieces", "gemma3")
    write_json(tmp_path / file, {"chat_template": f"{{% for m in messages %}}{content}<eos>{{% endfor %}}"})
    tokenizer, eos = read_tokenizer(tmp_path)
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode("the cat<eos> two 1<eos>")
    assert tokenizer.encode_chat([{"role": "user", "content": "<eos>"}]).count(eos) == 1
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": "a"})
    assert read_tokenizer(tmp_path)[0].encode_chat(CHAT) == tokenizer.encode("a")
