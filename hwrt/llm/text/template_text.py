"""Run a Jinja template while recording which characters of the output the template itself wrote.

The template's literals become `TemplateText`, which keeps that record through string operations. A plain
`str` counts as the caller's, so an operation that loses the record can never make a caller's text trusted.
The characters always come from the real operation on the real values.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

_FILLER = "\u2588"
"""It stands in for the caller's characters. It is printable and has no case, so operations keep it."""
_HTML_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&#39;", '"': "&#34;"}


class TemplateText(str):
    """A string that knows which of its characters come from the template, and which from the caller."""

    _mask: bytes
    """For each character, 1 if it is the template's and 0 if it is the caller's."""

    def __new__(cls, text: str, mask: bytes | None = None) -> Self:
        """Without a `mask`, the text keeps its own. A plain string is the caller's."""
        self = super().__new__(cls, _plain(text))
        self._mask = _mask_of(text) if mask is None else mask
        return self

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> "TemplateText":
        text = super().__getitem__(key)
        return TemplateText(text, self._mask[key] if isinstance(key, slice) else bytes([self._mask[key]]))

    def lstrip(self, chars: str | None = None, /) -> "TemplateText":
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> "TemplateText":
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> "TemplateText":
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> "TemplateText":
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str, /) -> "TemplateText":
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().rsplit(sep, maxsplit), sep)

    def partition(self, sep: str, /) -> tuple[str, str, str]:
        before, found, after = self._located(super().partition(sep), None)
        return before, found, after

    def rpartition(self, sep: str, /) -> tuple[str, str, str]:
        before, found, after = self._located(super().rpartition(sep), None)
        return before, found, after

    def join(self, parts: Iterable[str], /) -> "TemplateText":
        parts = list(parts)
        return TemplateText(super().join(parts), self._mask.join(map(_mask_of, parts)))

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if not old or not (1 in self._mask or 1 in _mask_of(new)):
            return super().replace(old, new, count)
        return TemplateText(new).join(self.split(old, count))

    def _located(self, parts: Iterable[str], separator: str | None) -> list[str]:
        """Give consecutive parts of this text their share of the record."""
        if 1 not in self._mask:
            return list(parts)
        located, at = list[str](), 0
        for part in parts:
            at = self.find(part, at)
            located.append(self[at : at + len(part)])
            at += len(part) + len(separator or "")
        return located


class _TrackedMarkup(Markup):
    """What the filter `safe` gives, with the same record."""

    _mask: bytes


def trusted(text: str) -> TemplateText:
    """Text that counts as the template's own."""
    return TemplateText(text, b"\1" * len(text))


def is_trusted(text: str) -> bool:
    return 0 not in _mask_of(text)


def concatenate(parts: Iterable[str]) -> TemplateText:
    return _EMPTY.join(parts)


def _mask_of(text: str) -> bytes:
    return getattr(text, "_mask", b"") or bytes(len(text))


def _markup(text: TemplateText) -> Markup:
    markup = _TrackedMarkup(_plain(text))
    markup._mask = text._mask  # noqa: SLF001 (the underscore hides it from templates)
    return markup


def _add(left: str, right: str) -> str:
    """As in Jinja, text that is added to markup is escaped for HTML."""
    if not isinstance(left, Markup) and not isinstance(right, Markup):
        return concatenate((left, right))
    return _markup(
        concatenate(each if isinstance(each, Markup) else _escaped(each) for each in (left, right))
    )


def _escaped(text: str) -> str:
    for character, entity in _HTML_ESCAPES.items():
        text = text.replace(character, entity)
    return text


def _plain(text: str) -> str:
    return str.__str__(text)


_EMPTY = trusted("")


class TrackingEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox whose templates render to `TemplateText`."""

    concat = staticmethod(concatenate)
    intercepted_binops = frozenset({"+", "%", "*"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self.filters = {name: _tracked_filter(each) for name, each in (self.filters | dict(filters)).items()}
        join = self.filters["join"]
        self.filters["join"] = jinja2.pass_eval_context(  # An iterator could be read only once.
            lambda context, items, *args, **kwargs: join(context, list(items), *args, **kwargs)
        )
        # A filter that takes the context is not evaluated at compile time, which would give a plain string.
        self.filters["_literal"] = jinja2.pass_context(lambda _, text: trusted(text))
        self.filters["_text"] = jinja2.pass_context(lambda _, *values: concatenate(map(_as_text, values)))

    def compile_tracked(self, source: str, globals: dict[str, Any]) -> tuple[jinja2.Template, set[str]]:
        """Return the template, and the string literals in it."""
        rewriter = _Rewriter()
        tree = rewriter.visit(self.parse(source)).set_environment(self)
        return self.from_string(tree, globals), rewriter.literals

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = super().call
        text: Any = getattr(function, "__self__", None)
        if type(text) not in (str, TemplateText) or not self.is_safe_callable(function):
            return call(context, function, *args, **kwargs)
        # Jinja adds these for functions that take the context.
        kwargs = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        name = function.__name__
        if name in vars(TemplateText):
            return getattr(TemplateText(text), name)(*args, **kwargs)
        return _tracked(getattr(str, name), text, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            return _tracked(self.binop_table[operator], left, right)
        return _add(left, right) if isinstance(left, str) and isinstance(right, str) else left + right

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        sandboxed = super().wrap_str_format
        if sandboxed(value) is None:
            return None

        def apply(text: str, /, *args: Any, **kwargs: Any) -> Any:
            method: Any = sandboxed(getattr(_plain(text), value.__name__))
            return method(*args, **kwargs)

        return lambda *args, **kwargs: _tracked(apply, value.__self__, *args, **kwargs)


class _Rewriter(NodeTransformer):
    """Wraps the literals, and the places where Jinja's generated code would convert or join strings."""

    def __init__(self) -> None:
        self.literals = set[str]()

    def get_visitor(self, node: nodes.Node) -> Any:
        return self._rewrite

    def _rewrite(self, node: nodes.Node) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                self.literals.add(text)
                return _filtered("_literal", nodes.Const(text))
            case nodes.Concat():
                return _filtered("_text", *node.nodes)
            case nodes.Output():
                node.nodes = [_filtered("_text", *node.nodes)]
        return node


def _filtered(name: str, value: nodes.Expr, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno or 1)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text: str = trusted(str(value)) if type(value) is int else _tracked(str, value)
    return text


def _tracked_filter(function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # The context or the environment comes first.

    @functools.wraps(function)
    def apply(*args: Any, **kwargs: Any) -> Any:
        value, *others = args[skipped:]
        value = TemplateText(value) if type(value) is str else value
        return _tracked(functools.partial(function, *args[:skipped]), value, *others, **kwargs)

    return apply


def _tracked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a pure function that keeps no record, and work the record of its result out.

    It is called again with a filler for the caller's characters. What stays the same is the template's.
    """
    result = function(*args, **kwargs)
    is_text = isinstance(result, str | list) and not isinstance(result, TemplateText)
    if not is_text or not any(1 in _mask_of(text) for text in _strings([args, kwargs])):
        return result
    try:
        shadow = function(*_filled(args), **{key: _filled(value) for key, value in kwargs.items()})
    except Exception:  # It depends on what the caller wrote, so its result counts as the caller's.
        return result
    if isinstance(result, list) and isinstance(shadow, list) and len(result) == len(shadow):
        return [_compared(*pair) for pair in zip(result, shadow, strict=True)]
    return _compared(result, shadow)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _filled(value: Any) -> Any:
    """Return the value with the caller's characters masked, except white space and control codes."""
    if isinstance(value, str) and not is_trusted(value):
        codes, is_kept = _codes(value), np.frombuffer(_mask_of(value), bool)
        filled = np.where(is_kept | (codes <= ord(" ")), codes, np.uint32(ord(_FILLER)))
        return filled.tobytes().decode("utf-32-le", "surrogatepass")
    if isinstance(value, dict):
        return {_filled(key): _filled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_filled, value))
    return value if isinstance(value, str | int | float | jinja2.Undefined | None) else _FILLER


def _compared(result: Any, shadow: Any) -> Any:
    is_untracked = isinstance(result, str) and not hasattr(result, "_mask")
    if not is_untracked or not isinstance(shadow, str) or len(result) != len(shadow):
        return result
    codes = _codes(shadow)
    text = TemplateText(result, ((codes == _codes(result)) & (codes != ord(_FILLER))).tobytes())
    return _markup(text) if isinstance(result, Markup) else text


def _codes(text: str) -> np.ndarray[Any, Any]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
