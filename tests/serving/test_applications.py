"""What applications send, through their own clients, to a real server of a random model."""

import io
import json
import typing
import urllib.request

import numpy as np
import openai
import pydantic
import pytest
from chat_models import save_tokenizer
from helpers import random_model
from openai.types.responses import Response, ResponseStreamEvent
from servers import fetch, serving

import moe_jax

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.

CHAT = [{"role": "user", "content": "the cat"}]
ORIGIN = "https://app.test"
KEY = {"Authorization": "Bearer first"}


class Order(pydantic.BaseModel):
    """Orders a dish."""

    dish: typing.Literal["soup", "pie"]
    count: int = pydantic.Field(ge=1, le=9)
    hot: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    tokenizer = save_tokenizer("qwen3", folder / "tokenizer")
    model = random_model({"model.vocab_size": 300, "model.num_layers": 2})
    moe_jax.export(model, folder / "model", tokenizer=tokenizer)
    (folder / "keys").write_text("first\nsecond\n")
    flags = f"--api_keys={folder / 'keys'}", f"--cors_origin={ORIGIN}", "--max_batch=4"
    with serving(folder / "model", *flags, "--context=2048", key="first") as server:
        server.folder = folder / "model"
        yield server


def post(server, path, **body):
    status, text = fetch(f"{server.url}/v1/{path}", json.dumps(body).encode(), **KEY)
    return status, json.loads(text) if text.startswith("{") else text


def test_openais_helpers(server):
    chat = server.client.chat.completions
    options = {"model": "m", "messages": CHAT, "seed": 1, "reasoning_effort": "none"}
    parsed = chat.parse(response_format=Order, n=3, **options)
    assert all(isinstance(choice.message.parsed, Order) for choice in parsed.choices)

    options |= {"tools": [openai.pydantic_function_tool(Order)], "tool_choice": "required"}
    (whole,) = chat.parse(**options).choices
    with chat.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices
    orders = [call.function.parsed_arguments for call in whole.message.tool_calls]
    assert [call.function.parsed_arguments for call in streamed.message.tool_calls] == orders
    assert (whole.finish_reason, whole.message.content, type(orders[0])) == (
        "tool_calls",
        None,
        Order,
    )

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "done"}
        for call in streamed.message.tool_calls
    ]
    options |= {"messages": [*CHAT, streamed.message, *results], "tool_choice": "auto"}
    assert chat.create(max_tokens=2, **options).usage.prompt_tokens_details.cached_tokens > 50
    (cut,) = chat.create(max_tokens=30, **options | {"tool_choice": "required"}).choices
    assert cut.finish_reason == "length"
    broken = {"id": "1", "type": "function", "function": {"name": "Order", "arguments": '{"di'}}
    options["messages"] = [*CHAT, {"role": "assistant", "tool_calls": [broken]}, *CHAT]
    assert chat.create(max_tokens=1, **options).choices


def test_reasoning(server):
    words = moe_jax.data.load_tokenizer(str(server.folder))
    (closer,) = words.encode_prompt("</think>")
    body = {"chat_template_kwargs": {"opens": True}, "logit_bias": {str(closer): 4}}
    answer = server.client.chat.completions.parse(
        model="m", messages=CHAT, seed=2, response_format=Order, logprobs=True, extra_body=body
    )
    (choice,) = answer.choices
    raw = b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode()
    assert [text.strip() for text in raw.split("</think>")] == [
        choice.message.reasoning_content.strip(),
        choice.message.content,
    ]
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < len(raw)


def test_responses(server):
    responses = server.client.responses
    options = {"model": "m", "reasoning": {"effort": "none"}, "temperature": 0}
    plain = responses.create(input="the cat", max_output_tokens=6, **options)
    chat = post(
        server,
        "chat/completions",
        messages=CHAT,
        max_tokens=6,
        temperature=0,
        reasoning_effort="none",
    )[1]
    assert (plain.output_text, plain.status) == (
        chat["choices"][0]["message"]["content"],
        "incomplete",
    )
    assert isinstance(responses.parse(input="a", text_format=Order, **options).output_parsed, Order)

    tool = {"type": "function", "name": "order", "parameters": Order.model_json_schema()}
    options |= {"tools": [tool], "tool_choice": {"type": "function", "name": "order"}}
    with responses.stream(input=CHAT, instructions="Be brief.", **options) as stream:
        (call,) = stream.get_final_response().output
    Order.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    items = [*CHAT, call.model_dump(), result]
    Response.model_validate(post(server, "responses", input=items, **options)[1])
    for more in ({"chat_template_kwargs": {"opens": True}}, {"tool_choice": "none"}, {}):
        body = options | more | {"input": "a", "stream": True, "max_output_tokens": 70}
        lines = post(server, "responses", **body)[1].splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        deltas = "".join(event.get("delta", "") for event in events)
        (item,) = events[-1]["response"]["output"]
        assert deltas == (item.get("arguments") or item["content"][0]["text"])


def test_langchain(server):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    for responses in (False, True):
        model = ChatOpenAI(
            model="m",
            base_url=f"{server.url}/v1",
            api_key="first",
            reasoning_effort="none",
            use_responses_api=responses,
            max_tokens=200,
        )
        for method in ("json_schema", "function_calling"):
            assert isinstance(model.with_structured_output(Order, method=method).invoke("a"), Order)
        first, *others = model.bind_tools([Order], tool_choice="Order").stream("a")
        answer = sum(others, first)
        (call,) = answer.tool_calls
        result = ToolMessage(str(Order(**call["args"])), tool_call_id=call["id"])
        assert model.invoke([HumanMessage("a"), answer, result]).usage_metadata["output_tokens"]


def test_other_clients(server):
    benchmark = {  # As `vllm bench serve` sends it.
        "model": "m",
        "temperature": 0.0,
        "repetition_penalty": 1.0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "logit_bias": {"0": 100},  # EOS.
    }
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    for path, body in [
        ("completions", {"prompt": "the cat", "max_tokens": 7, "logprobs": None}),
        ("chat/completions", {"messages": parts, "max_completion_tokens": 7}),
    ]:
        *_, usage, done = post(server, path, **benchmark, **body)[1].strip().split("\n\n")
        assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (7, "data: [DONE]")
    clock = {
        "name": "get_time",
        "description": "",
        "parameters": {"properties": {}, "type": "object"},
    }
    harmless = {  # Open WebUI sends its built-in tools by default.
        "tools": [{"type": "function", "function": clock}],
        "messages": [
            {"role": "user", "content": "a", "name": "ann"},
            {"role": "assistant", "content": None},
        ],
        **{
            "user": "u",
            "store": True,
            "metadata": {},
            "service_tier": "auto",
            "modalities": ["text"],
        },
        **{"top_k": -1, "min_p": 0, "best_of": 1, "echo": False, "stop": None, "priority": 0},
    }
    assert post(server, "chat/completions", max_tokens=2, **harmless)[0] == 200


def test_quick_refusals(server):
    def schema(definition):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}

    def tool(**function):
        return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}

    nested = {}
    for _ in range(70):
        nested = {"items": nested}
    chain = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}, {}]} for i in range(9000)}
    links = [{"$ref": f"#/$defs/{i + 1}", "type": "object"} for i in range(30)]
    doubling = {str(i): {"properties": {"a": link, "b": link}} for i, link in enumerate(links)}
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for fields, words in [
        (schema({"type": "thing"}), "thing"),
        (schema({"type": "string", "pattern": "("}), "regex"),
        (schema({"$ref": "#/nowhere"}), "nowhere"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "schema cannot be used"),
        (schema({"$ref": "#/$defs/0", "$defs": chain}), "nested too deeply"),
        (schema({"$ref": "#/$defs/0", "$defs": doubling | {"30": {}}}), "within 2 seconds"),
        (schema({"enum": [2**53 + 1]}), "make it a string"),
        ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
        (schema({}) | {"continue_final_message": True}, "cannot go with a schema"),
        (schema(nested), "nested over 64 deep"),
        (schema({"const": "a" * 500_000}), "500,000 characters"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        (tool(name='a"b'), "tools.0.function.name"),
        (tool(parameters={"type": "array"}), "the type object"),
        (tool(parameters={"properties": 3}), "properties"),
        (tool() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "not among"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot be set"),
        ({"logit_bias": {"300": 1}}, "from 0 to 299"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"messages": picture}, "images and other media are not read"),
    ]:
        status, body = post(
            server, "chat/completions", **{"messages": CHAT, "max_tokens": 1} | fields
        )
        assert (status, words in body["error"]["message"]) == (400, True), body
    status, body = post(server, "responses", input="a", previous_response_id="resp_1")
    assert (status, body["error"]["param"]) == (400, "previous_response_id")


def test_the_prefix_cache(server):
    def cached(key="first", **fields):
        client = server.client.with_options(api_key=key)
        answer = client.completions.create(model="m", prompt=list(range(200)), extra_body=fields)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached(n=4), cached(), cached("second"), cached(cache_salt="s"), cached(k=1)] == [
        *(0, 199, 0, 0, 0)
    ]


def test_experts(server):
    body = {"prompt": "the cat", "max_tokens": 5, "temperature": 0, "return_experts": True}
    (choice,) = post(server, "completions", **body)[1]["choices"]
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    expected = np.array(moe_jax.load(server.folder)([tokens]).routing.experts[:, 0]).swapaxes(0, 1)
    expected[-1] = -1
    assert choice["experts"] == expected.tolist()
    events = post(server, "completions", stream=True, **body)[1].split("data: ")[1:-1]
    rows = [row for event in events for row in json.loads(event)["choices"][0]["experts"]]
    assert rows == choice["experts"]


def test_cors(server):
    def allowed(origin, method):
        asks = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        headers = {"Origin": origin} | (asks if method == "OPTIONS" else KEY)
        request = urllib.request.Request(f"{server.url}/v1/models", None, headers, method=method)
        try:
            answer = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.headers["access-control-allow-origin"]

    for method in ("OPTIONS", "GET"):
        assert (allowed(ORIGIN, method), allowed("https://other.test", method)) == (ORIGIN, None)


def test_the_terminal_chat(server, command, monkeypatch):
    def talk(*flags):
        monkeypatch.setattr(
            "sys.stdin", io.StringIO("the \\\ncat\n\nmat\n/reset\nthe \\\ncat\n/exit\na\n")
        )
        options = "--max_tokens=4", "--temperature=0", "--logit_bias=70:50", "--system=Hi"
        return command("chat", *flags, *options)

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    assert talk(f"--url={server.url}")[::2] == (
        2,
        "moe-jax: error: the API key is missing or wrong\n",
    )
    monkeypatch.setenv("MOE_JAX_API_KEY", "first")
    status, coloured, _ = talk(f"--url={server.url}/v1", "--color_layer=-1")
    assert talk(f"--model={server.folder}", "--color_layer=1")[:2] == (status, coloured)
    first, _, third = coloured.split()
    assert (status, first.count("\x1b[0m"), first) == (0, 4, third)


@pytest.mark.parametrize("origin", ["*", "https://app.test/", "app.test"])
def test_a_cors_origin_that_is_unsafe_or_would_match_nothing_is_refused(
    origin, model_folder, command
):
    status, _, errors = command("serve", f"--model={model_folder}", f"--cors_origin={origin}")
    assert (status, "--cors_origin" in errors) == (2, True)
