import json
import math
import re

import jax
import numpy as np
import pytest
from helpers import tiny_config

import moe_jax
from moe_jax.analysis.plan import plan
from moe_jax.model.mixers import PAGE_SIZE, Room
from moe_jax.offload.usage import write_usage
from moe_jax.parallel import make_mesh
from moe_jax.training.program import Program


def planned(command, folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(command("plan", f"--model={folder}", "--json", *flags)[1])


def test_a_config_of_trillions_needs_no_weights(command, tmp_path):
    config = {
        "model_type": "mixtral",
        "torch_dtype": "bfloat16",
        "hidden_size": 8192,
        "intermediate_size": 11392,
        "num_hidden_layers": 64,
        "num_local_experts": 100,
    }
    figures = planned(command, tmp_path, config, "--config.mesh.expert=50", "--config.mesh.model=8")
    expert = 3 * 8192 * 11392
    rest = 64 * 8192 * (2 * 8192 + 2 * 2048 + 100 + 2) + 8192 * (2 * 32000 + 1)
    assert (figures["total_params"], figures["active_params"]) == (
        6400 * expert + rest,
        128 * expert + rest,
    )
    assert (figures["expert_share"], round(figures["active_share"], 3)) == (0.02, 0.026)
    assert (round(figures["weight_bytes"] / 1e12, 1), figures["devices_for_weights"]) == (3.6, 46)
    assert figures["expert_load_seconds"] == 2 * expert / 3e9


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "olmoe", "qwen2_moe", "qwen3_moe"])
def test_parameters_are_those_of_transformers(family, command, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2)
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(config)
    assert planned(command, tmp_path, config.to_dict())["total_params"] == peer.num_parameters()


def test_serving_bytes_are_those_of_a_loaded_model(model_folder, command):
    flags = ["--dtype=bfloat16", "--config.mesh.expert=4", "--config.mesh.model=2"]
    figures = json.loads(command("plan", f"--model={model_folder}", "--json", *flags)[1])
    with jax.set_mesh(make_mesh(1, 4, 2)):
        model = moe_jax.load(model_folder, "bfloat16")
    leaves = jax.tree.leaves(model)
    assert figures["total_params"] == sum(leaf.size for leaf in leaves)
    assert figures["weight_bytes"] == sum(leaf.nbytes for leaf in leaves)
    assert figures["serving_bytes_per_device"] == sum(a.addressable_data(0).nbytes for a in leaves)
    state = model.blocks[0].mixer.state_spec.allocate(Room(1), "float32", "xla")
    page = sum(array.nbytes for array in state.paged)
    assert figures["kv_bytes_per_token_on_cpu"] == 2 * page / PAGE_SIZE


def test_flops_are_those_of_a_compiled_program():
    """XLA counts a loop's body once, so it is given the dense model as wide as k experts."""
    sizes = {"model.d_model": 512, "moe.d_expert": 512, "model.num_layers": 2, "data.seq_len": 32}
    dense = tiny_config(
        sizes | {"model.dense_layers": (0, 1), "model.d_dense": 1024, "moe.backend": "xla"}
    )
    shapes = moe_jax.model.model_shapes(dense.model, dense.moe)
    compiled = jax.jit(lambda model: model(np.zeros((1, 32), int)).logits).lower(shapes).compile()
    flops = plan(tiny_config(sizes), "float32")["flops_per_token"]
    assert flops == pytest.approx(compiled.cost_analysis()["flops"] / 32, 0.02)


def test_training_bytes_and_traffic_are_those_of_the_compiled_step():
    config = tiny_config(
        {
            "mesh.data": 2,
            "mesh.expert": 2,
            "mesh.model": 2,
            "data.batch_size": 256,
            "model.num_layers": 2,
        }
    )
    figures, program = plan(config, "float32"), Program(config, make_mesh(2, 2, 2))
    compiled = program.trace_step().lower().compile()
    memory, usage = figures["training_bytes_per_device"], compiled.memory_analysis()
    assert memory["weights"] + memory["moments"] == pytest.approx(usage.alias_size_in_bytes, abs=64)
    assert 0.4 < (memory["activations"] + memory["gradients"]) / usage.temp_size_in_bytes < 1.5

    def result_bytes(operation):
        lines = (line for line in compiled.as_text().splitlines() if "later_rounds" not in line)
        results = "".join(
            m[1] for line in lines if (m := re.search(f"= (.*?) {operation}\\(", line))
        )
        return sum(
            4 * math.prod(map(int, dims.split(",")))
            for dims in re.findall(r"32\[([\d,]+)\]", results)
        )

    traffic = figures["traffic_bytes_per_step"]  # Between two devices, half of a buffer travels.
    assert traffic["expert_exchange"] == result_bytes("all-to-all") / 2
    assert traffic["weight_gathers"] == pytest.approx(result_bytes("all-gather") / 2, 0.2)
    assert traffic["model_axis"] + traffic["gradient_sums"] == pytest.approx(
        result_bytes("all-reduce"), 0.1
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--model or --config is required"),
        ("--config.mesh.expert=5", r"mesh.expert (5) does not divide"),
        ("--config.steps=1 --device_memory=lots", "must be a size such as"),
        ("--config.steps=1 --expert_memory=1MB", "needs --profile"),
    ],
)
def test_bad_flags(flags, message, command):
    status, _, errors = command("plan", *flags.split())
    assert (status, message in errors) == (2, True)


def test_attention_flops_by_hand():
    sizes = {"model.num_layers": 2, "model.sliding_window": 3, "model.full_attention_layers": 0}
    one, five = (
        plan(tiny_config(sizes | {"data.seq_len": n}), "float32")["flops_per_token"] for n in (1, 5)
    )
    keys = (1 + 2 + 3 + 4 + 5) / 5 + (1 + 2 + 3 + 3 + 3) / 5
    assert five - one == round(2 * 2 * 16 * (keys - 2))


def test_tiers_follow_a_profile(command, tmp_path):
    load = np.random.default_rng(0).permutation(12).reshape(3, 4) + 1
    write_usage(tmp_path, "m", [0, 1, 2], load)
    flags = [
        "plan",
        "--config.moe.num_experts=4",
        f"--profile={tmp_path}",
        f"--expert_memory={10 * 196608 + 9}",
    ]
    tiers = json.loads(command(*flags, "--json")[1])["tiers"]
    uses = [sorted(load[tuple(place)] for place in tier["experts"]) for tier in tiers.values()]
    assert uses == [[11, 12], list(range(3, 11)), [1, 2]]
    assert "On disk: 2 experts" in command(*flags)[1]
    assert "of another model" in command(*flags, "--config.model.num_layers=4")[2]


@pytest.mark.parametrize(
    ("memory", "fits"), [("64GB", "whole"), ("8GB", "with the expert cache"), ("3GB", "no")]
)
def test_it_says_whether_a_model_fits_and_how_fast_it_decodes(memory, fits, command, tmp_path):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
    speeds = "--memory_speed=40GB", "--disk_speed=2GB"
    own = planned(command, tmp_path, config, "--dtype=int4", f"--memory={memory}", *speeds)[
        "on_cpu"
    ]
    experts = 48 * 8 * 3 * 768 * 2048 * 4.625 / 8
    others = 48 * 2048 * (2 * 4096 + 2 * 512 + 4 * 128) + 151936 * 2048
    assert own["bytes_read_per_token"] == pytest.approx(experts + others, 0.005)
    assert own["fits"] == fits
    if fits == "whole":
        assert own["tokens_per_second"] == pytest.approx(40e9 / (experts + others), 0.005)
    elif fits != "no":
        assert 3e9 < own["expert_memory"] < 6e9
        assert 2e9 / experts < own["tokens_per_second"] < 2 * 2e9 / experts


def test_a_quantised_model_is_planned_as_it_loads(model_folder, command, tmp_path):
    moe_jax.quantize(model_folder, tmp_path / "int4", max_tokens=0)
    moe_jax.export(model_folder, tmp_path / "m.gguf", dtype="bfloat16")
    for source in (tmp_path / "int4", tmp_path / "m.gguf"):
        figures = json.loads(command("plan", f"--model={source}", "--json")[1])
        loaded = jax.tree.leaves(moe_jax.load(source))
        assert figures["weight_bytes"] == sum(leaf.nbytes for leaf in loaded)
