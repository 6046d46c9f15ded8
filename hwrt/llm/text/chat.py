"""A model's own chat template, rendered in a sandbox."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from hwrt import InvalidInputError, ModelError
from hwrt.llm.text.template_text import TrackingEnvironment, trusted

Message = Mapping[str, Any]

_ROLE_NAME = re.compile("[A-Za-z_]{1,32}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SAMPLE_CHATS = ("user", "user assistant user", "system user assistant user", "user assistant tool")


class ChatTemplate:
    """A model's Jinja template. It renders as transformers does, since templates are written against that."""

    def __init__(
        self,
        source: object,
        path: Path,
        special_tokens: Mapping[str, str],
        *,
        adds_bos: bool = False,
        adds_eos: bool = False,
    ) -> None:
        """`source` is what the file at `path` has for a template. It is judged when it is first used.

        With `adds_bos` or `adds_eos`, a chat starts or ends with that token even if the template omits it.
        """
        self.source, self.path = source, path
        self._special_tokens = {name: trusted(text) for name, text in special_tokens.items()}
        self.omitted = (
            special_tokens["bos_token"] if adds_bos else "",
            special_tokens["eos_token"] if adds_eos else "",
        )
        """What `render` leaves out at the start and the end, because the tokenizer adds it to every chat."""

    def with_source(self, source: object, path: Path) -> "ChatTemplate":
        """Return another template for the same special tokens."""
        bos, eos = map(bool, self.omitted)
        return ChatTemplate(source, path, self._special_tokens, adds_bos=bos, adds_eos=eos)

    @property
    def literals(self) -> set[str]:
        """The strings that the template has to write with."""
        return self._compiled[1] | set(self._special_tokens.values())

    def samples(self) -> list[str]:
        """Return what it writes around messages of the usual roles."""
        samples = []
        for roles in _SAMPLE_CHATS:
            with contextlib.suppress(InvalidInputError):  # Many templates refuse some roles.
                samples.append(self.render([{"role": role, "content": "\0"} for role in roles.split()]))
        return samples

    def render(self, messages: Sequence[Message]) -> str:
        """Return the text of the conversation, up to where the assistant's answer starts.

        It is a `TemplateText`, which tells the template's own characters from those of the messages.
        """
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        return self._render(messages)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows content only as a list of parts, as some multimodal models' templates do."""

        def shows(message: Message) -> bool:
            with contextlib.suppress(InvalidInputError):
                return "\0" in self._render([message])
            return False

        probe = {"role": "user", "content": "\0"}
        return not shows(probe) and shows(_with_parts(probe))

    def _render(self, messages: Sequence[Message]) -> str:
        template, _ = self._compiled
        try:
            text = template.render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template in {self.path} is not safe to run: {error}") from None
        except Exception as error:
            raise InvalidInputError(f"the model's chat template refused the messages: {error}") from error
        return text.removeprefix(self.omitted[0]).removesuffix(self.omitted[1])

    @cached_property
    def _compiled(self) -> tuple[jinja2.Template, set[str]]:
        if not isinstance(self.source, str) or not self.source:
            raise ModelError(f"{self.path} has no chat template. Give the prompt as text (--raw in the CLI).")
        filters = {"tojson": lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)}
        environment = TrackingEnvironment(
            filters, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            return environment.compile_tracked(self.source, helpers)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template in {self.path} is not valid: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja's own declaration)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


def _with_parts(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def normalize(message: object) -> dict[str, Any]:
    """Check a message, and join content that is given as parts with line breaks, as llama.cpp and vLLM do.

    As in transformers, a field that is None is left out, and reasoning gets the names that templates read.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidInputError(f"a message is a mapping with a role and content, not {message!r:.80}")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InvalidInputError(
            f"a message's content must be text or a list of text parts, not {content!r:.80}"
        )
    # A template may build a token around the role, as in `'<|' + role + '|>'`.
    role = trusted(message["role"]) if _ROLE_NAME.fullmatch(message["role"]) else message["role"]
    fields = {**message, "role": role, "content": content}
    fields = {name: value for name, value in fields.items() if value is not None}
    if reasoning := [fields[name] for name in _REASONING_FIELDS if name in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    return fields
