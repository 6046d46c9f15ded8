"""The real `openai` client, which checks each response against its schema, and a real `hwrt serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

from support import oracle, servers
from support.checkpoints import EOS, IDS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

MODEL = "org/tiny"
CHAT = {"model": MODEL, "messages": oracle.CHAT, "max_tokens": 12, "temperature": 0}
TEXT = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))


@pytest.fixture
def answer(tokenizer):
    """What transformers answers."""
    return tokenizer.decode(oracle.recorded()["plain"]["answer"][:12])


@pytest.fixture
def chat(server):
    return lambda **changes: server.client.chat.completions.create(**CHAT | changes)


@pytest.fixture
def complete(server):
    return lambda **changes: server.client.completions.create(**TEXT | changes)


def content(reply):
    return reply.choices[0].message.content


def test_it_listens_on_loopback_and_lists_its_model(server):
    assert server.url.startswith("http://127.0.0.1:")
    (listed,) = server.client.models.list()
    assert (listed.id, listed.max_model_len) == (MODEL, 1024)
    assert server.client.models.retrieve(MODEL.upper()) == listed
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()


def test_a_chat_is_answered_as_transformers_answers_it(chat, answer):
    reply = chat(max_tokens=3, max_completion_tokens=12, user="someone", tools=[], stop=None)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (answer, "length", None)
    assert (reply.model, reply.id) == (MODEL, f"chatcmpl-{reply._request_id}")
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (12, reply.usage.prompt_tokens + 12)


def test_a_stream_joins_to_the_whole_and_ends_with_its_usage(server, chat, answer):
    *chunks, last, usage = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in [*chunks, last]) == answer
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert {(chunk.id, chunk.choices[0].finish_reason, chunk.usage) for chunk in chunks} == {
        (last.id, None, None)
    }
    assert (last.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == ("length", [], 12)

    raw = server.http.post("/v1/chat/completions", json=CHAT | {"stream": True})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in raw.text


def test_the_clients_own_accumulator_rebuilds_the_whole(server, chat):
    options = {"logprobs": True, "top_logprobs": 2, "n": 2, "temperature": 1, "seed": 3, "stop": ["e", "t"]}
    with server.client.chat.completions.stream(**CHAT | options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, whole in zip(streamed.choices, chat(**options).choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (whole.message.content, whole.finish_reason)
        assert ours.logprobs.content == whole.logprobs.content


def test_parts_and_the_developer_role_mean_what_text_and_the_system_role_do(chat):
    def parts(text):
        return [{"type": "text", "text": line} for line in text.split("\n")]

    plain = chat(messages=[{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "Hello"}])
    other = [
        {"role": "developer", "content": parts("Be\nbrief")},
        {"role": "user", "content": parts("Hello")},
    ]
    assert chat(messages=other).choices == plain.choices


def test_a_reply_can_go_back_as_it_came_and_the_history_is_cached(chat):
    history = [{"role": "user", "content": "A long question. " * 10}]
    first = chat(messages=history)
    second = chat(
        messages=[*history, first.choices[0].message.model_dump(), {"role": "user", "content": "And?"}]
    )
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
    assert cached[0] == 0
    assert cached[1] >= first.usage.prompt_tokens // 32 * 32


def cached_tokens(send, text, **fields):
    return send(**text, max_tokens=1, extra_body=fields).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_callers_share_a_cached_prefix_only_if_all_their_identifiers_agree(chat, complete, field):
    for send, text in (
        (chat, user(f"{field} is my secret. " * 4)),
        (complete, {"prompt": f"{field}. " * 20}),
    ):
        other = "cache_salt" if field == "user" else "user"
        callers = [{field: "a"}, {field: "b"}, {}, {other: "a"}, {field: "a", other: "b" * 5000}, {field: 7}]
        assert [cached_tokens(send, text, **caller) for caller in callers] == [0] * len(callers)
        assert cached_tokens(send, text, **{field: "a"}) > 0


@pytest.mark.parametrize("opt_out", [{"reuse_prefix": False}, {"prompt_cache_options": {"mode": "explicit"}}])
def test_a_request_that_opts_out_neither_fills_nor_reads_the_prefix_cache(chat, opt_out):
    text, implicit = user(f"{opt_out} " * 4), {"prompt_cache_options": {"mode": "implicit", "ttl": "30m"}}
    found = [cached_tokens(chat, text, **fields) > 0 for fields in (opt_out, {}, opt_out, implicit)]
    assert found == [False, False, False, True]


def test_a_long_answer_with_logprobs_is_what_its_stream_gives(server, chat, complete):
    options = {"max_tokens": 70, "n": 2, "temperature": 1, "seed": 1, "extra_body": {"ignore_eos": True}}
    whole = chat(**options, logprobs=True, top_logprobs=5).choices[1].logprobs.content
    chunks = (chunk.choices[0] for chunk in chat(**options, logprobs=True, top_logprobs=5, stream=True))
    assert [e for c in chunks if c.index == 1 and c.logprobs for e in c.logprobs.content] == whole
    table = complete(**options, logprobs=5).choices[1].logprobs
    assert [len(column) for column in table.model_dump().values()] == [70] * 4


def test_a_stream_does_not_gather_all_of_its_tokens_that_have_no_text(chat):
    options = {"logit_bias": {str(EOS): 100}, "extra_body": {"ignore_eos": True}, "max_tokens": 70}
    tables = (chunk.choices[0].logprobs for chunk in chat(**options, logprobs=True, stream=True))
    assert [len(table.content) for table in tables if table] == [64, 6]


def test_an_error_has_the_served_name_and_not_the_models_path(complete, tiny):
    with pytest.raises(openai.BadRequestError, match=f"{MODEL} has a context") as caught:
        complete(prompt="x" * 2000)
    assert str(tiny.parent) not in str(caught.value)


def test_a_stop_string_across_tokens_is_never_sent(chat, tokenizer):
    letters = {
        "logit_bias": {str(tokenizer.token_to_id(letter)): 100 for letter in "abcdef"},
        "max_tokens": 30,
    }
    text = content(chat(**letters, temperature=2, seed=1))
    stop = text[10:14]
    whole, chunks = (chat(**letters, temperature=2, seed=1, stop=stop, stream=how) for how in (False, True))
    assert (content(whole), whole.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == content(whole)


def test_the_models_own_end_is_a_stop_with_a_logprob_and_no_text(chat):
    reply = chat(logit_bias={str(EOS): 100}, logprobs=True)
    (entry,) = reply.choices[0].logprobs.content
    assert (content(reply), reply.choices[0].finish_reason, entry.token, entry.bytes) == ("", "stop", "", [])
    assert chat(logit_bias={str(EOS): 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 12


def test_a_seed_repeats_alone_and_in_a_crowd_and_sampling_is_the_default(chat, answer):
    def sample(seed):
        return content(chat(temperature=openai.omit, seed=seed))

    alone = list(map(sample, range(-2, 6)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sample, range(-2, 6))) == alone
    assert len(set(alone)) == 8
    assert [choice.message.content for choice in chat(temperature=1, seed=0, n=3).choices] == alone[2:5]
    assert (
        content(chat(temperature=2, top_p=0))
        == content(chat(temperature=2, extra_body={"top_k": 1}))
        == answer
    )


def test_logprobs_spell_the_answer_and_rank_the_likeliest(chat, answer):
    entries = chat(logprobs=True, top_logprobs=20).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == answer
    for entry in entries:
        values = [each.logprob for each in entry.top_logprobs]
        assert (len(values), values[0], entry.top_logprobs[0].token) == (20, entry.logprob, entry.token)
        assert values == sorted(values, reverse=True)
        assert 20 / 260 < np.exp(values).sum() < 1


def test_completions_take_text_or_ids_and_several_of_either(complete, tokenizer):
    ids = tokenizer.encode(TEXT["prompt"]).ids
    one, other = complete(), complete(prompt=IDS)
    assert complete(prompt=ids).choices == one.choices
    both = complete(prompt=[ids, IDS], n=2)
    texts = 2 * [one.choices[0].text] + 2 * [other.choices[0].text]
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(texts))
    assert both.usage.prompt_tokens == len(ids) + len(IDS)
    assert complete(echo=True).choices[0].text == TEXT["prompt"] + texts[0]
    assert complete(prompt=[ids], echo=True, max_tokens=0).choices[0].text == TEXT["prompt"]
    assert complete(max_tokens=openai.omit).usage.completion_tokens == 16
    assert complete(prompt=[5] * 1020).usage.total_tokens == 1024


def test_a_completion_streams_with_its_logprobs(server, complete, tokenizer):
    options = {"logprobs": 2, "logit_bias": {str(tokenizer.token_to_id("a")): 100}}
    (whole,) = complete(**options).choices
    assert (whole.logprobs.tokens, whole.logprobs.text_offset) == (12 * ["a"], list(range(16, 28)))
    assert [top["a"] for top in whole.logprobs.top_logprobs] == whole.logprobs.token_logprobs
    # The client's schema for these chunks lacks the null finish reason that the protocol has.
    lenient = server.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    *chunks, last = (chunk.choices[0] for chunk in lenient.completions.create(**TEXT | options, stream=True))
    assert ("".join(chunk.text for chunk in chunks), last.finish_reason) == (whole.text, "length")
    assert [chunk.logprobs.token_logprobs[0] for chunk in chunks] == whole.logprobs.token_logprobs


def test_values_that_ask_for_nothing_and_whole_floats_change_nothing(chat, complete, answer):
    idle = {"echo": False, "verbosity": "medium", "functions": [], "chat_template_kwargs": {}, "audio": None}
    messages = [message | {"reasoning_content": "", "tool_calls": []} for message in oracle.CHAT]
    assert content(chat(messages=messages, max_tokens=12.0, n=1.0, extra_body=idle)) == answer
    assert complete(logprobs=False, suffix="").choices == complete().choices
    assert len(chat(seed=10**4300 - 1, n=2).choices) == 2


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("changes", "param", "code"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "unsupported_parameter"),
        ({"tool_choice": "required"}, "tool_choice", "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, "response_format", "unsupported_parameter"),
        ({"min_p": 0.1}, "min_p", "unsupported_parameter"),
        ({"temprature": 0}, "temprature", "unsupported_parameter"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[0].content.type", "unsupported_parameter"),
        (user("x" * 1024), "messages", "context_length_exceeded"),
        (user("x" * 2_000_000), "messages", "context_length_exceeded"),
        (user(None), "messages[0].content", "invalid_value"),
        (user(["text"]), "messages[0].content", "invalid_value"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role", "invalid_value"),
        ({"messages": []}, "messages", "invalid_value"),
        ({"messages": [{"role": "user", "content": ""}] * 10_001}, "messages", "invalid_value"),
        ({"temperature": "hot"}, "temperature", "invalid_value"),
        ({"temperature": 3}, "temperature", "invalid_value"),
        ({"max_tokens": True}, "max_tokens", "invalid_value"),
        ({"max_tokens": 2.5}, "max_tokens", "invalid_value"),
        ({"skip_special_tokens": False}, "skip_special_tokens", "unsupported_parameter"),
        ({"max_tokens": 0}, "max_tokens", "invalid_value"),
        ({"stop": [1]}, "stop[0]", "invalid_value"),
        ({"n": 129}, "n", "invalid_value"),
        ({"user": {"id": 1}}, "user", "invalid_value"),
        ({"logit_bias": dict.fromkeys(map(str, range(4097)), 1)}, "logit_bias", "invalid_value"),
        ({"top_logprobs": 2}, None, "invalid_value"),
        ({"logit_bias": {"260": 1}}, None, "invalid_value"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_chat_is_a_400_that_names_its_field_before_any_stream(chat, changes, param, code):
    with pytest.raises(
        openai.BadRequestError, match="context" if "context" in code else next(iter(changes))
    ) as caught:
        chat(stream=True, extra_body=changes)
    assert (caught.value.param, caught.value.code, caught.value.type) == (
        param,
        code,
        "invalid_request_error",
    )


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True, "logprobs": 0}, "echo"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [260]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": ["short", "x" * 1024]}, "prompt"),
        ({"prompt": ["a", "b"], "n": 65}, "n"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_completion_is_a_400_that_names_its_field(complete, changes, param):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(**changes)
    assert caught.value.param == param


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 100_000,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
    ],
    ids=lambda body: ascii(body)[:20],
)
def test_malformed_json_is_a_400(server, body):
    reply = server.http.post("/v1/completions", content=body)
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]["message"]


def test_a_body_may_have_a_bom_and_no_model(server, answer):
    body = json.dumps(CHAT | {"model": None}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        server.http.post("/v1/chat/completions", content=body).json()["choices"][0]["message"]["content"]
        == answer
    )


def test_a_body_past_the_limit_is_a_413_declared_or_not(server, chat, answer):
    fitting = json.dumps(CHAT).encode().ljust(4 << 20)
    for body, status in ((fitting, 200), (fitting + b" ", 413), (iter([fitting, b" "]), 413)):
        assert server.http.post("/v1/chat/completions", content=body).status_code == status
    assert content(chat()) == answer


def test_only_health_needs_no_key(server):
    with pytest.raises(openai.AuthenticationError) as caught:
        server.client.with_options(api_key="wrong").chat.completions.create(**CHAT)
    assert caught.value.code == "invalid_api_key"
    for header in ("", servers.KEY, f"Basic {servers.KEY}", "Bearer é".encode()):
        found = [
            server.http.get(path, headers={"authorization": header}).status_code
            for path in ("/v1/models", "/metrics", "/status", "/health")
        ]
        assert found == [401, 401, 401, 200]
    assert server.http.post("/health", headers={"authorization": ""}).status_code == 401
    assert server.http.get("/status", headers={"authorization": f"bearer {servers.KEY}"}).status_code == 200


def test_what_is_not_there_is_a_404_in_the_protocols_form(server, chat):
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        chat(model="another")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        server.client.embeddings.create(model=MODEL, input="a")
    wrong = server.http.get("/v1/completions")
    assert (wrong.status_code, wrong.headers["allow"], wrong.json()["error"]["code"]) == (
        405,
        "POST",
        "unknown_url",
    )


def test_metrics_count_requests_and_tokens(server, chat):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    before, usage = read(), chat().usage
    server.http.get("/no/such/path")
    after = read()
    for key, rise in {
        ("hwrt_requests_total", "/v1/chat/completions", "200"): 1,
        ("hwrt_requests_total", "other", "404"): 1,
        ("hwrt_prompt_tokens_total", MODEL): usage.prompt_tokens,
        ("hwrt_generated_tokens_total", MODEL): 12,
        ("hwrt_time_to_first_token_seconds_count", MODEL): 1,
        ("hwrt_time_between_tokens_seconds_count", MODEL): 11,
    }.items():
        assert after[key] - before.get(key, 0) == rise, key
    assert (after["hwrt_device_healthy", "cpu:0"], after["hwrt_kv_cache_size_tokens", MODEL]) == (1, 4096)
