"""The limits on a body's JSON, which hold before it is parsed."""

import json

import pytest

from hwrt.serve import schemas
from hwrt.serve.errors import ApiError
from hwrt.serve.nesting import MAX_CONTAINERS, MAX_DEPTH, MAX_STRINGS, MAX_VALUES, require_simple


def array(item, count):
    return b"[%s]" % b",".join([item] * count)


@pytest.mark.parametrize(
    ("build", "most", "cause"),
    [
        (lambda count: b"[" * count + b"]" * count, MAX_DEPTH, "levels"),
        (lambda count: b'{"a":' * count + b"0" + b"}" * count, MAX_DEPTH, "levels"),
        (lambda count: array(b"{}", count - 1), MAX_CONTAINERS, "arrays and objects"),
        (lambda count: array(b'"\\\\"', count), MAX_STRINGS, "strings"),
        (lambda count: array(b"0", count), MAX_VALUES, "values"),
    ],
)
def test_json_past_a_limit_is_refused_unparsed(build, most, cause, monkeypatch):
    require_simple(build(most))
    monkeypatch.delattr(schemas, "from_json")
    with pytest.raises(ApiError, match=f"{most:,} {cause}") as caught:
        schemas.ChatBody.parse(build(most + 1))
    assert (caught.value.status, caught.value.code) == (400, "json_too_complex")


@pytest.mark.parametrize("text", ["[{", '"[', '\\"[', "[,,,,,\\"])
def test_brackets_and_quotes_in_a_text_do_not_count(text):
    content = text * (2 * MAX_CONTAINERS + 1)
    body = json.dumps({"messages": [{"role": "user", "content": content}] * 2}).encode()
    assert schemas.ChatBody.parse(body).messages[1].content == content


def test_the_longest_conversation_is_within_the_limits():
    parts = [{"type": "text", "text": "a"}] * 2
    message = {"role": "user", "name": "b", "content": parts, "tool_calls": []}
    require_simple(json.dumps({"messages": [message] * schemas.MAX_MESSAGES}).encode())
