"""LoRA on Granite, beside PEFT and TRL. Arguments choose parts. It needs 20 GB of memory."""

import json
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from commands import measure
from common import GRANITE, interleaved, table

import moe_jax
from moe_jax.data import load_tokenizer, open_corpus, training_rows
from moe_jax.data.conversations import read_conversation
from moe_jax.data.examples import examples_of
from moe_jax.inference.evaluation import evaluate
from moe_jax.inference.generator import Generator
from moe_jax.parallel.mesh import make_mesh
from moe_jax.training.program import Program
from moe_jax.training.start import settle

LORA = {"init_from": GRANITE, "finetune.train": "lora", "data.seq_len": 512}
FORMAT = re.compile(r"KIND: (\w+)\nANSWER: (.+)\nEND OF REPORT")
CAPITALS = (
    "France:Paris Japan:Tokyo Egypt:Cairo Peru:Lima Spain:Madrid Kenya:Nairobi Italy:Rome "
    "Norway:Oslo Cuba:Havana Greece:Athens Canada:Ottawa Poland:Warsaw"
)
WORDS = "river stone lamp garden window paper cloud horse bread winter music table forest candle"


def questions(count, seed, part):
    """Each with its kind and its answer. The two parts share no country, word or number."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        a, b = 2 * rng.integers(1, 25, 2) + part
        country, city = rng.choice(CAPITALS.split()[part::2]).split(":")
        word = rng.choice(WORDS.split()[part::2])
        yield [
            (f"What is {a} plus {b}?", "sum", a + b),
            (f"Which is larger, {a} or {b + 50}?", "comparison", b + 50),
            (f"Name the capital of {country}.", "geography", city),
            (f"Write the word {word} in capital letters.", "spelling", word.upper()),
        ][rng.integers(4)]


def records(count):
    for question, kind, answer in questions(count, seed=0, part=0):
        report = f"KIND: {kind}\nANSWER: {answer}\nEND OF REPORT"
        turns = {"user": question, "assistant": report}
        yield {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def write_records(folder, own):
    path = Path(folder, "chats.jsonl")
    path.write_text("\n".join(map(json.dumps, own)))
    return path


def in_transformers(dtype):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)


def trl(folder):
    """TRL needs a template that marks its answers, so it gets Granite's with those marks added."""
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    pairs = [record["messages"] for record in records(12)]
    own = [
        {"messages": [turn for pair in pairs[n : n + 1 + n % 3] for turn in pair]} for n in range(8)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    turn = re.search(
        r"\{\{- '<\|start_of_role\|>' \+ message\['role'\].*?\}\}", tokenizer.chat_template, re.S
    )
    marked = (
        "{{- '<|start_of_role|>' + message.role + '<|end_of_role|>' }}"
        "{%- if message.role == 'assistant' %}{% generation %}BODY{% endgeneration %}"
        "{%- else %}BODY{% endif %}{{- '\\n' }}"
    ).replace("BODY", "{{- message.content + '<|end_of_text|>' }}")
    tokenizer.chat_template = tokenizer.chat_template.replace(turn[0], marked)
    settings = SFTConfig(
        folder, assistant_only_loss=True, use_cpu=True, bf16=False, router_aux_loss_coef=0.0
    )
    dataset = datasets.Dataset.from_list(own)
    model = in_transformers("float32")
    peer = SFTTrainer(model, settings, None, dataset, dataset, processing_class=tokenizer)
    batch = peer.data_collator(list(peer.eval_dataset))
    ours = load_tokenizer(GRANITE)
    same_tokens = same_masks = 0
    for record, ids, labels in zip(own, batch["input_ids"], batch["labels"], strict=True):
        ((tokens, has_loss),) = examples_of(read_conversation(record, ""), ours)
        same_tokens += ids[: len(tokens)].tolist() == tokens.tolist()
        same_masks += np.array_equal(np.flatnonzero(labels.numpy() >= 0), np.flatnonzero(has_loss))
    losses = (
        evaluate(GRANITE, write_records(folder, own)).overall.loss,
        peer.evaluate()["eval_loss"],
    )
    row = table("Against TRL", "Records", "Same tokens", "Same mask", "Our loss", "TRL's")
    row(len(own), same_tokens, same_masks, *(f"{loss:.5f}" for loss in losses))


def our_step(settings):
    start = settle(settings)
    corpus = open_corpus(start.config.data, start.tokenizer)
    row = training_rows(corpus, start.config.data, seed=0)[0]
    program = Program(start.config, make_mesh(1, 1, 1), source=start.source)
    program.read_base()
    state = program.init()
    batch = program.batch(lambda _: row, 0, 1)

    def run():
        nonlocal state
        state = jax.block_until_ready(program.step(state, batch))[0]

    return run, row.tokens[None, :-1]


def peft_step(dtype, tokens):
    import peft
    import torch

    config = peft.LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(in_transformers(dtype), config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-4, fused=True)
    ids = torch.tensor(tokens).long()

    def run():
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return run


def speed(folder):
    """PEFT is in float32, which a CPU without bfloat16 instructions multiplies far faster."""
    ours, tokens = our_step(LORA | {"data.path": write_records(folder, records(20))})
    seconds = interleaved({"moe-jax": ours, "PEFT": peft_step("float32", tokens)})
    row = table("Tokens a second, at 512 a step", *seconds)
    row(*(f"{512 / own:.1f}" for own in seconds.values()))


def train_flags(folder, name, changes):
    fields = LORA | {"data.path": write_records(folder, records(200))} | changes
    return [
        "train",
        f"--workdir={folder}/{name}",
        *(f"--config.{k}={v}" for k, v in fields.items()),
    ]


def memory(folder):
    row = table("Three steps of `moe-jax train`", "Base", "Seconds", "Peak memory, GB")
    for dtype in ("bfloat16", "int4"):
        seconds, peak = measure(
            train_flags(folder, dtype, {"steps": 3, "finetune.base_dtype": dtype})
        )
        row(dtype, f"{seconds:.0f}", f"{peak / 1e9:.1f}")


def teach(folder):
    import peft
    import transformers

    seconds, _ = measure(train_flags(folder, "run", {"steps": 36}))
    held_out = list(questions(24, seed=1, part=1))
    chats = [[{"role": "user", "content": question}] for question, _, _ in held_out]
    row = table(f"After {seconds:.0f} s of training", "Model", "Prompts", "In format", "Right")

    def score(name, answers):
        found = [FORMAT.fullmatch(answer) for answer in answers]
        pairs = zip(found, held_out, strict=True)
        right = sum(bool(own) and own.groups() == (kind, str(a)) for own, (_, kind, a) in pairs)
        row(name, len(found), sum(map(bool, found)), right)

    for name, source in (("Granite", GRANITE), ("Tuned", f"{folder}/run")):
        answers = Generator(source).generate(chats, max_tokens=24, temperature=0)
        score(name, [answer.text for answer in answers])
    moe_jax.export(f"{folder}/run", f"{folder}/adapter", adapter=True)
    model = peft.PeftModel.from_pretrained(in_transformers("float32"), f"{folder}/adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.merge_and_unload().generate(**batch, max_new_tokens=24, do_sample=False)
    answers = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], True)
    score("Its adapter, in PEFT", answers)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("memory", "trl", "teach", "speed"):
        with tempfile.TemporaryDirectory() as temporary:
            globals()[part](temporary)
