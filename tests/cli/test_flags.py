import json

import pytest
from helpers import ROOT

from moe_jax import Config, default_config
from moe_jax.cli.config_flags import parse_settings


def parsed(*flags, file=None):
    return Config.from_dict(parse_settings(["train", f"--config={file or ''}", *flags], {})[1])


def test_no_flags_give_the_defaults():
    assert parsed() == Config() == Config.from_dict(Config().to_dict())
    moe = parsed().moe
    assert (moe.num_experts, moe.top_k, moe.balance_weight) == (32, 2, 0.01)
    assert (moe.noise_std, moe.noise_decay) == (0.1, 1e-5)


def test_every_kind_of_field_can_be_set():
    config = parsed(
        *("--config.steps", "7", "--config.moe.noise_std=1", "--config.data.path=2024"),
        *("--config.model.remat", "--config.moe.learn_noise=false"),
        *("--config.moe.normalize_gates=false", "--config.moe.capacity_factor=1.5"),
        *("--config.model.dense_layers=(0,2)", "--config.data.exclude=*.csv"),
        *("--config.optimizer.router.learning_rate=1e-4", "--config.model.d_model=64"),
    )
    assert (config.steps, config.moe.noise_std, config.data.path) == (7, 1.0, "2024")
    assert (config.model.remat, config.moe.learn_noise) == (True, False)
    assert (config.moe.normalize_gates, config.moe.capacity_factor) == (False, 1.5)
    assert (config.model.dense_layers, config.data.exclude) == ((0, 2), ("*.csv",))
    assert (config.optimizer.router.learning_rate, config.moe.d_model) == (1e-4, 64)


def test_flags_win_over_a_file_that_sets_only_some_fields(tmp_path):
    file = tmp_path / "run.py"
    source = 'def get_config():\r\n  return {"seed": 3, "moe": {"top_k": 4, "capacity_factor": 2}}'
    file.write_text(source, encoding="utf-8-sig")
    config = parsed("--config.moe.top_k=2", "--config.moe.capacity_factor=None", file=file)
    assert (config.seed, config.moe.top_k, config.moe.capacity_factor) == (3, 2, None)


def test_a_runs_stored_config_and_a_config_dict_can_be_used(tmp_path):
    config = Config.from_dict({"seed": 3, "data.path": tmp_path, "model.dense_layers": [1]})
    (tmp_path / "config.json").write_text(json.dumps({"config": config.to_dict()}))
    assert parsed(file=tmp_path / "config.json") == config
    assert Config.from_dict(default_config.get_config()) == Config()


@pytest.mark.parametrize("file", sorted((ROOT / "experiments").glob("*.py")), ids=lambda f: f.stem)
def test_the_experiments_are_valid(file):
    assert parsed(file=file) != Config()


def test_the_reference_experiment_has_its_published_settings():
    config = parsed(file=ROOT / "experiments" / "reference.py")
    router, experts = config.optimizer.router, config.optimizer.experts
    assert (config.moe.num_experts, config.moe.top_k) == (32, 2)
    assert (router.learning_rate, router.clip_norm) == (1e-4, 1.0)
    assert (experts.learning_rate, experts.clip_norm) == (3e-5, 0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config.moe.topk=2", "unknown config field moe.topk; did you mean moe.top_k?"),
        ("--config.top_k=2", "did you mean moe.top_k?"),
        ("--config.moe.top_k=33", "moe.top_k (33) is above moe.num_experts (32)"),
        ("--config.moe.top_k=two", "config.moe.top_k=two"),
        ("--config.steps=0", "steps must be between 1 and"),
        ("--config.moe.noise_std=nan", "moe.noise_std must be finite"),
        ("--config.moe.scores=relu", "moe.scores must be one of softmax, sigmoid"),
        ("--config.moe.num_groups=5", "moe.num_groups (5) must divide"),
        ("--config.optimizer.experts.clip_norm=-1", "optimizer.experts.clip_norm must be"),
        ("--config.optimizer.microbatches=3", "must divide data.batch_size (16)"),
        ("--config.model.num_heads=3", "must divide model.d_model (128)"),
        ("--config.model.dense_layers=3", "must be below model.num_layers (3)"),
        ("--config.moe.top_k=1 --config.moe.normalize_gates", "without a gradient"),
        ("--config.data.path=absent", "absent is no file or folder"),
        ("--config.data.path=empty", "holds no text"),
        ("--config=absent.py", "--config absent.py is not a file"),
        ("--config=misspelt.py", "unknown config field moe.num_expert;"),
        ("--config=broken.py", "broken.py line 1: NameError"),
        ("--steps=3", "did you mean --config.steps?"),
        ("--workdir=broken.py", "broken.py is a file, not a folder"),
        ("--coordinator=host:1", "go together"),
        ("--config.mesh.expert=3", "would: --config.mesh.data="),
        ("stray", "unexpected argument 'stray'"),
        ("--workdir=", "--workdir=DIR is required"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(flags, message, tmp_path, monkeypatch, command):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.py").write_text("def get_config(): return nothing")
    (tmp_path / "misspelt.py").write_text("def get_config(): return {'moe': {'num_expert': 4}}")
    monkeypatch.chdir(tmp_path)
    status, out, errors = command("train", "--workdir=run", *flags.split())
    assert message in errors
    assert (status, out, errors.count("\n"), (tmp_path / "run").exists()) == (2, "", 1, False)
