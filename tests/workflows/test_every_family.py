"""Takes a tiny checkpoint of each family through all that a user can do with a model."""

import json

import jax
import numpy as np
import pytest
from helpers import assert_close
from published import MOE_FAMILIES, text_type, their_model, torch, write
from rig import ADMIN, TEXT, Rig

import moe_jax

pytestmark = pytest.mark.long

SIZES = {"vocab_size": 256, "max_position_embeddings": 512}
MESH = "expert=2,model=2"


def their_scores(folder):
    logits = their_model(folder)(torch.tensor([TEXT])).logits[0, :-1].detach()
    return logits.log_softmax(-1).numpy()[np.arange(len(TEXT) - 1), np.array(TEXT[1:])]


@pytest.fixture(params=MOE_FAMILIES, scope="module")
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return write(tmp_path_factory.mktemp(family), family, SIZES)


@pytest.fixture
def succeeds(command):
    def run(*arguments):
        status, output, errors = command(*arguments)
        assert status == 0, errors
        return output

    return run


def test_the_commands(family, folder, corpus_folder, tmp_path, succeeds):
    model = f"--model={folder}"
    text = f"--data={corpus_folder}", "--seq_len=40", "--max_tokens=400"
    prompt = list(b"the cat sat")
    expected = their_model(folder).generate(torch.tensor([prompt]), max_new_tokens=4)
    (found,) = moe_jax.Generator(folder).generate([prompt], max_tokens=4)
    assert found.tokens == expected[0, len(prompt) :].tolist()

    plan = json.loads(succeeds("plan", model, "--json"))
    # ERNIE has its selection bias among its parameters, where other families have a buffer.
    theirs = their_model(folder).named_parameters()
    assert plan["total_params"] == sum(own.numel() for name, own in theirs if "e_score" not in name)
    loss = json.loads(succeeds("evaluate", model, *text, "--json"))["loss"]
    succeeds("profile", model, *text, f"--out={tmp_path / 'profile'}")
    succeeds("compress", model, *text, "--keep_experts=9", f"--out={tmp_path / 'small'}")
    assert json.loads((tmp_path / "small/config.json").read_text())["model_type"] == text_type(
        family
    )
    assert np.corrcoef(their_scores(tmp_path / "small"), their_scores(folder))[0, 1] > 0.7

    settings = {
        **{"init_from": str(folder), "data.path": str(corpus_folder), "data.seq_len": 16},
        **{"steps": 8, "eval_batches": 1, "data.batch_size": 8, "optimizer.learning_rate": 0.01},
        **{"mesh.expert": 2, "data.validation_fraction": 0.1},
    }
    moe_jax.train(settings, tmp_path / "run")
    succeeds("export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'tuned'}")
    tuned = json.loads(succeeds("evaluate", f"--model={tmp_path / 'tuned'}", *text, "--json"))
    assert tuned["loss"] < loss - 0.3


def test_lora_on_packed_pairs_over_int8(folder, tmp_path):
    pairs = ({"prompt": f"cat {n}: ", "completion": "the mat"} for n in range(40))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    settings = {
        **{"init_from": str(folder), "data.path": tmp_path / "pairs.jsonl", "data.seq_len": 48},
        **{"finetune.train": "lora", "finetune.base_dtype": "int8", "steps": 8},
        "optimizer.learning_rate": 0.01,
    }
    moe_jax.train(settings, tmp_path / "run")
    before, after = (
        moe_jax.evaluate(own, tmp_path / "pairs.jsonl").overall.loss
        for own in (folder, tmp_path / "run")
    )
    assert after < before - 0.5


def test_on_a_mesh_in_int8(folder):
    logits = moe_jax.load(folder, "int8", backend="xla")([TEXT]).logits[0, :-1]
    expected = jax.nn.log_softmax(logits)[np.arange(len(TEXT) - 1), np.array(TEXT[1:])]
    assert np.corrcoef(expected, their_scores(folder))[0, 1] > 0.95
    assert_close(Rig(folder, dtype="int8", mesh=MESH).scores()[0], expected, 1e-3)


def test_in_int4_behind_the_cache(folder, tmp_path):
    moe_jax.quantize(folder, tmp_path / "int4", max_tokens=64, seq_len=32)
    rig = Rig(tmp_path / "int4", "200kB")
    assert np.corrcoef(rig.scores()[0], their_scores(folder))[0, 1] > 0.8


def test_health_and_a_rollout_behind_the_cache(folder, tmp_path):
    rig = Rig(folder, "10MB", **ADMIN, state=tmp_path)
    assert_close(rig.scores()[0], their_scores(folder), 1e-4)
    key = int(rig.routed[0][0].max())
    rig.damage(key, np.nan)
    rig.ops.health.check(key)
    assert_close(rig.scores()[0], their_scores(folder), 1e-4)

    model = moe_jax.load(folder)
    down = next(iter(model.moe_layers.values())).experts.down
    down[...] = down[...].at[key].multiply(-2)
    rig.start(model, tmp_path / "new")
    for _ in range(6):
        rig.now += 3600
        scores = rig.scores()[0]
    assert_close(scores, their_scores(tmp_path / "new"), 1e-4)
