"""What applications ask of Granite's server in int8, beside llama.cpp's server in Q8_0."""

import json
import sys
import time
import typing
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pydantic
from common import GRANITE, interleaved, questions, table
from llama import as_gguf, llama_server

from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.config import Sampling
from moe_jax.inference.sampler import Sampler, draw_on_host

sys.path.append(str(Path(__file__).parents[1] / "drills"))
from harness import PROSE, Server, load

warnings.filterwarnings("ignore", "deprecated")  # The client's word for completions.

CHECKPOINT = open_checkpoint(GRANITE)
TOKENIZER = tokenizer_of(CHECKPOINT)
TEXT = TOKENIZER.encode_prompt(PROSE[:200_000])
RNG = np.random.default_rng()
FOLLOW_UPS = ("Can you say that more simply?", "Give me an example.", "Thanks. What else matters?")
SOAK_CLIENTS = 32
SOAK_SECONDS = 600


def passage(tokens):
    start = RNG.integers(len(TEXT) - tokens)
    return TEXT[start : start + tokens]


def system_prompt(tokens):
    return {"role": "system", "content": TOKENIZER.decode(passage(tokens))}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0, timeout=900)


class Turn(typing.NamedTuple):
    text: str
    times: list[float]  # Of each piece of text, from the request's start.
    tokens: int


def take_turn(client, messages, question, max_tokens, **options):
    """Adds the question and its answer to the messages."""
    messages.append({"role": "user", "content": question})
    options = {"temperature": 0, "stream_options": {"include_usage": True}} | options
    start = time.perf_counter()
    texts = []
    times = []
    for chunk in client.chat.completions.create(
        model="m", messages=messages, max_tokens=max_tokens, stream=True, **options
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            texts.append(chunk.choices[0].delta.content)
            times.append(time.perf_counter() - start)
    messages.append({"role": "assistant", "content": "".join(texts)})
    return Turn("".join(texts), times, chunk.usage.completion_tokens)


def compare(row, name, clients, measure, inputs, digits=3):
    """Each server gets each input in turn. Returns the medians, by server."""
    results = np.median([[measure(client, own) for client in clients] for own in inputs], axis=0)
    for label, values in zip(name, results.T, strict=True):
        row(label, *(f"{value:.{digits}f}" for value in values))
    return results


def first_tokens(client, chat):
    system, question = chat
    messages = [system]
    turns = [take_turn(client, messages, text, 32) for text in (question, *FOLLOW_UPS)]
    return turns[0].times[0], np.median([turn.times[0] for turn in turns[1:]])


def short_prompt(client, prompt):
    start = time.perf_counter()
    options = {"max_tokens": 17, "temperature": 0, "extra_body": {"ignore_eos": True}}
    chunks = client.completions.create(model="m", prompt=prompt, stream=True, **options)
    times = [time.perf_counter() - start for _ in chunks]
    step = np.median(np.diff(times))
    return times[0], step, times[0] / step


def eight_chats(client, chats):
    system, openings = chats

    def chat(opening):
        messages = [system]
        return sum(take_turn(client, messages, q, 48).tokens for q in (opening, *FOLLOW_UPS))

    start = time.perf_counter()
    with ThreadPoolExecutor(len(openings)) as pool:
        return [sum(pool.map(chat, openings)) / (time.perf_counter() - start)]


def beside_llama():
    model = as_gguf(CHECKPOINT.folder, "q8_0")
    with Server(GRANITE, "", "--dtype=int8") as ours, llama_server(model, 8, 4096) as theirs:
        clients = client_of(ours.url), client_of(theirs)
        for client in clients:
            take_turn(client, [], "Hello", 8)
        row = table("Beside llama.cpp's server", "Measure", "moe-jax", "llama.cpp")
        names = "First token after a system prompt of 1,500 tokens, s", "In later turns, s"
        compare(row, names, clients, first_tokens, [(system_prompt(1500), q) for q in questions(3)])
        names = "First token for 16 tokens, s", "A decode step, s", "Their ratio"
        compare(row, names, clients, short_prompt, [passage(16) for _ in range(15)])
        chats = [(system_prompt(200), questions(8, seed)) for seed in (1, 2)]
        compare(row, ["8 clients in chats of 4 turns, tokens/s"], clients, eight_chats, chats, 1)


class Review(pydantic.BaseModel):
    topic: str = pydantic.Field(max_length=40)
    difficulty: typing.Literal["easy", "medium", "hard"]
    minutes: int = pydantic.Field(ge=1, le=600)
    keywords: list[typing.Annotated[str, pydantic.Field(max_length=20)]] = pydantic.Field(
        max_length=3
    )


def tool_loop(client):
    """Returns the functions that the model called by itself, and its answer."""
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather now.", "parameters": city}
    options = {
        "model": "m",
        "temperature": 0,
        "tools": [{"type": "function", "function": function}],
    }
    messages = [{"role": "user", "content": "What is the weather in Zurich right now?"}]
    called = []
    for _ in range(4):
        message = client.chat.completions.create(messages=messages, **options).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            called.append(f"{call.function.name}({call.function.arguments})")
            result = json.dumps({"celsius": 17, "sky": "fog"})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert "17" in (message.content or ""), (called, message)
    return called, message.content


def structured():
    schema = {"name": "review", "schema": Review.model_json_schema()}
    as_json = {"response_format": {"type": "json_schema", "json_schema": schema}}
    with Server(GRANITE, "", "--dtype=int8") as server:
        client = client_of(server.url)
        row = table("Tools and JSON", "Measure", "Value")
        row("A tool loop", tool_loop(client))

        def ask(task, **options):
            question = f"Describe this task in JSON: {task}"
            return take_turn(client, [], question, temperature=0.8, **options)

        def step_seconds(turn):
            return (turn.times[-1] - turn.times[0]) / (len(turn.times) - 1)

        ratios = []
        for task in questions(20):
            held = ask(task, max_tokens=300, **as_json)
            ratios.append(step_seconds(ask(task, max_tokens=held.tokens)) / step_seconds(held))
        row("Decoding under a schema, over plain speed", f"{np.median(ratios):.3f}")
        with ThreadPoolExecutor(16) as pool:
            turns = pool.map(lambda task: ask(task, max_tokens=300, **as_json), questions(100) * 2)
            valid = [Review.model_validate_json(turn.text) for turn in turns]
        row("Answers of 200 that fit the schema", len(valid))


def sampling():
    row = table("Drawing one of 150,000 tokens, ms", "Logits", "top-p 0.9", "top-k 50 too")
    for name, spread in {"peaked": 4, "flat": 1}.items():
        logits = spread * RNG.standard_normal(150_000, np.float32)
        draws = {}
        for top_k in (0, 50):
            sampler = Sampler(Sampling(temperature=0.8, top_p=0.9, top_k=top_k), [], RNG, None)
            rows = {0: (sampler, sampler.adjustments((), len(logits)))}
            draws[top_k] = lambda rows=rows, logits=logits: draw_on_host(logits[None], rows)
        row(name, *(f"{1000 * seconds:.2f}" for seconds in interleaved(draws).values()))


def soak(dtype="bfloat16", kv_memory="180MB"):
    """The KV cache is so small that sequences are preempted and prefixes are evicted."""
    systems = [system_prompt(length) for length in (60, 140, 200, 300)]
    chats = [(systems[number % 4], question) for number, question in enumerate(questions(40))]

    def answer(client, number):
        system, question = chats[number % len(chats)]
        return number % len(chats), take_turn(client, [system], question, 64).text

    with Server(GRANITE, "", f"--dtype={dtype}", "--prefix_cache=false") as server:
        client = client_of(server.url)
        alone = dict(answer(client, number) for number in range(len(chats)))
    memory = []
    with Server(GRANITE, "", f"--dtype={dtype}", f"--kv_memory={kv_memory}") as server:
        client = client_of(server.url)
        with load(lambda number: answer(client, number), SOAK_CLIENTS) as results:
            for _ in range(10):
                time.sleep(SOAK_SECONDS / 10)
                memory.append(server.metric("process_resident_memory_bytes") / 1e9)
        row = table(f"{SOAK_CLIENTS} clients for {SOAK_SECONDS} s, in {dtype}", "Measure", "Value")
        row("Requests, none of which failed", len(results))
        row("Answers that were the same as alone", sum(alone[i] == t for _, (i, t) in results))
        row("Preemptions", f"{server.metric('preemptions_total'):.0f}")
        row("Tokens from the prefix cache", f"{server.metric('cached_tokens_total'):.0f}")
        row("Memory by the minute, GB", ", ".join(f"{size:.2f}" for size in memory))
        row("Programs compiled after ready", len(server.recompiled))


def soak_in_int8():
    soak("int8", "305MB")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("sampling", "beside_llama", "structured", "soak", "soak_in_int8"):
        globals()[part]()
