"""Runs the manual's examples. Its commands get tiny models and few steps, and no other change."""

import contextlib
import re
import runpy
import shlex
import shutil
import sys

import jax
import pytest
from helpers import ROOT, TINY, random_model, run, start

import moe_jax
from moe_jax.config import Config
from moe_jax.schema import flatten
from moe_jax.training import train

PAGES = {
    page.stem: page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
SMALLER = {  # As a tiny model has fewer layers and experts.
    r"ibm-granite/\S+|(?<==)M\b": "granite",
    r"HuggingFaceTB/\S+": "dense",
    r"\b12\b": "1",
    r"min_k = 6": "min_k = 1",
    r"keep_experts=24": "keep_experts=4",
    r"JAX_NUM_CPU_DEVICES=8 ": "",  # The tests have as many.
}
SHORT = ["--config.steps=1", "--config.data.seq_len=16", "--config.data.batch_size=8"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def smaller(text):
    for pattern, replacement in SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


def commands(page):
    """Those for many hosts are left to their own tests."""
    lines = smaller("".join(blocks(page, "sh"))).replace("\\\n", " ").splitlines()
    wanted = (line for line in lines if re.match("moe-jax |curl ", line))
    return [shlex.split(line, comments=True) for line in wanted if "--coordinator" not in line]


EXAMPLES = {f"{page}-{i}": code for page in PAGES for i, code in enumerate(blocks(page, "python"))}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.usefixtures("own_registries")
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[name], name, "exec"), {})


@contextlib.contextmanager
def server_url(arguments):
    with start(
        [sys.executable, "-m", "moe_jax", *arguments, "--port=0", "--max_batch=1"]
    ) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stderr.readline())[0]
            assert any(line.startswith("Ready") for line in server.stderr)
            yield url
        finally:
            server.kill()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
@pytest.mark.usefixtures("own_registries")
@pytest.mark.long
def test_commands_run(page, command, model_folder, corpus_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "experiments", "experiments")
    shutil.copytree(model_folder, "granite")
    for name, domain in [
        ("my_text/recipes", "words"),
        ("my_text/sums", "sums"),
        ("tenants/acme", "sums"),
    ]:
        shutil.copytree(corpus_folder / domain, name)
    (tmp_path / "chats.jsonl").write_text('{"prompt": "the", "completion": "cat"}')
    (tmp_path / "server.toml").write_text(smaller("".join(blocks(page, "toml"))))
    if "--model=runs/quickstart" in PAGES[page]:
        train(TINY | {"steps": 1}, "runs/quickstart")
    if "init_from=HuggingFaceTB" in PAGES[page]:
        moe_jax.export(random_model({"model.dense_layers": (0, 1)}), "dense")

    with contextlib.ExitStack() as servers:
        url = None
        for program, name, *flags in commands(page):
            if name == "serve":
                url = servers.enter_context(server_url([name, *flags]))
            elif program == "curl":
                address = name.replace("http://127.0.0.1:8000", url)
                retry = ["--retry", "9", "--retry-delay", "1", "--fail", "--noproxy", "*"]
                assert '"assistant"' in run([program, address, *flags, *retry]).stdout
            else:
                flags += SHORT * (name in ("train", "sweep"))
                if name == "train":
                    flags += ["--config.model.num_layers=1"] * ("init_from" not in str(flags))
                flags += {"sweep": ["--cell=0"], "rollout": [f"--url={url}"]}.get(name, [])
                status, _, errors = command(name, *flags)
                assert status == 0, errors


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        folder = ROOT if page == "README" else ROOT / "docs"
        prose = re.sub(r"`+.*?`+", "", text, flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = (folder / path).read_bytes().decode(errors="replace") if path else text
            titles = re.findall(r"^#+ (.*)", target, re.M)
            anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            assert anchor in ["", *anchors], (page, path, anchor)


def test_every_field_is_documented_with_its_default():
    page = PAGES["configuration"]
    documented = dict(re.findall(r"^\| `([\w.]+)(?<!\.py)` \| (.*?) \|", page, re.M))
    assert documented == {name: str(value) for name, value in flatten(Config().to_dict()).items()}


def test_the_api_reference_is_current_and_has_every_public_name():
    rendered = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["render"]()
    assert PAGES["api"] == rendered, "run python scripts/api_reference.py"
    assert set(moe_jax.__all__) <= set(re.findall(r"^### moe_jax\.(\w+)$", rendered, re.M))


def test_the_tutorial_shows_the_files_that_it_runs():
    router, sweep = blocks("tutorial", "python")
    assert (ROOT / "experiments" / "routers" / "cosine.py").read_text().endswith(router)
    assert (ROOT / "experiments" / "cosine_scale.py").read_text().endswith(sweep)
