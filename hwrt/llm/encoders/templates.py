"""Texts to the tokens of an encoder that reads them through a template, as those made of decoders may."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hwrt import InvalidInputError, ModelError
from hwrt.llm.encoders.texts import Reader, Text, TextFormat, Tokenized, is_pair
from hwrt.llm.text.chat import ChatTemplate

_ROLES = {1: ("user",), 2: ("query", "document")}
_PROBES = ("probe of the first text", "probe of the second text")
_INSTRUCTION = re.compile(r"(?<=<Instruct>: )[^\n{]*(?=\n)")
_PLACEHOLDER = re.compile(r"\{(prompt|query|document)}")


class Template(NamedTuple):
    """Writes out what the model reads for one text, or for a query and a document."""

    texts: int
    """How many it takes. Any other input goes to the model as it is."""
    render: Callable[[Sequence[str], str], str]
    """Takes the texts and the prompt."""


def chat_template(
    source: object, path: Path, special_tokens: Mapping[str, str], texts: int, opens_answer: bool = False
) -> Template | None:
    """Return a chat template with the messages that sentence-transformers gives it, if it shows them all."""
    if isinstance(source, str):
        source = f"{{% set add_generation_prompt = {opens_answer} %}}\n{source}"
    template = ChatTemplate(source, path, special_tokens)

    def with_content(wrap: Callable[[str], Any]) -> Template:
        def render(given: Sequence[str], prompt: str) -> str:
            turns = [*([("system", prompt)] if prompt else []), *zip(_ROLES[texts], given, strict=True)]
            return str(template.render([{"role": role, "content": wrap(text)} for role, text in turns]))

        return Template(texts, render)

    for candidate in (with_content(str), with_content(lambda text: [{"type": "text", "text": text}])):
        with suppress(InvalidInputError):  # Many templates refuse some roles.
            shown = candidate.render(_PROBES[:texts], "")
            if all(probe in shown for probe in _PROBES[:texts]):
                return candidate
    return None


def is_for_reranking(source: object, path: Path) -> bool:
    """Whether a chat template shows a query and a document, and nothing that a user says."""
    try:
        return bool(chat_template(source, path, {}, 2)) and not chat_template(source, path, {}, 1)
    except ModelError:  # A model without a valid template can still continue a text.
        return False


def format_template(source: str) -> Template:
    """Return the template of a GGUF reranker.

    A prompt replaces the instruction in Qwen3's template, and in any other it goes before the query.
    """
    with_prompt, count = _INSTRUCTION.subn("{prompt}", source, 1)
    with_prompt = with_prompt if count else source.replace("{query}", "{prompt}{query}")

    def render(given: Sequence[str], prompt: str) -> str:
        texts = {"prompt": prompt, "query": given[0], "document": given[1]}
        return _PLACEHOLDER.sub(lambda found: texts[found[1]], with_prompt if prompt else source)

    return Template(2, render)


class TemplateReader(Reader):
    """A reader that tokenises a text with the template around it. A cut keeps the template's end."""

    def __init__(self, template: Template, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._template = template

    def read(self, texts: Sequence[Any], first: int, text_format: TextFormat) -> list[Text]:
        query, results = text_format.query, []
        asked = [] if query is None else [self._sampled(query, "the query")]
        for index, text in enumerate(texts, first):
            label = f"text {index}" if query is None else f"document {index}"
            own = (
                [text] if isinstance(text, str) else text if text_format.takes_pairs and is_pair(text) else []
            )
            if not len(own) or len(asked) + len(own) != self._template.texts:
                results += super().read([text], index, text_format)
                continue
            parts = [*asked, *(self._sampled(each, label, text_format.max_document_tokens) for each in own)]
            subject = f"{label} with the query" if asked else label
            results.append(self._checked(self._rendered(parts, subject, text_format), label))
        return results

    def _sampled(self, text: str, label: str, most: int | None = None) -> tuple[str, Tokenized]:
        """Return as much of a text as can matter, and what is known of the whole."""
        if most is None and len(text) <= self._sample:
            self._require_unicode(text, label)
            return text, Tokenized([], len(text), len(text), True)
        from_end = self._truncates_left and not most
        [read] = self._tokenize([text], [label], "", from_end, most)
        if len(read.tokens) == most:
            return self._library.decode(read.tokens, skip_special_tokens=False), read
        return text[-read.sampled :] if from_end else text[: read.sampled], read

    def _rendered(self, parts: Sequence[tuple[str, Tokenized]], label: str, text_format: TextFormat) -> Text:
        [tokens] = self._encode(
            [self._template.render([text for text, _ in parts], text_format.prompt)], [label]
        )
        if not text_format.truncate:
            self._require_fit(label, len(tokens), *(read._replace(tokens=[]) for _, read in parts))
        elif len(tokens) > self._context:
            end = self._ending(text_format.prompt)
            tokens = [*self._kept(tokens, self._context)[: self._room(len(end))], *end]
        return Text(np.array(tokens, np.int32), len(tokens))

    def _ending(self, prompt: str) -> list[int]:
        """Return the tokens with which the template ends, whatever its texts are."""
        samples = [
            self._template.render([filler] * self._template.texts, prompt) for filler in ("0", "1 2 3 4")
        ]
        one, other = self._encode(samples, ["the template"] * 2)
        same = next((at for at, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b), 0)
        return one[len(one) - same :]
