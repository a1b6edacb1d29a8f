import ctypes
import gc
import os
import platform
import shutil
import sys
import time

import hypothesis
import jax
import pytest

from moe_jax import registry

gc.set_threshold(100_000, 20, 10)  # As the command line does. Tracing makes many lasting objects.
os.environ["JAX_PLATFORMS"] = "cpu"  # For the processes that tests start, too.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests' programs are tiny, so nearly all of their time is compilation.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"

# Whatever a test does with a gs:// path, Google's clients stay on this machine.
os.environ |= {"STORAGE_EMULATOR_HOST": "http://127.0.0.1:0", "NO_GCE_CHECK": "true"}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup():
    if time.time() > float(os.environ.get("MOE_JAX_TEST_DEADLINE", "inf")):
        pytest.skip("this machine was too slow to reach it before MOE_JAX_TEST_DEADLINE")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["MOE_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))
    # Many tests, and the processes that they start, compile the same programs.
    programs = str(tmp_path_factory.mktemp("programs"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = programs
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    jax.config.update("jax_compilation_cache_dir", programs)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def nan_in_new_memory():
    """Has glibc fill what it allocates with ones, where a CPU would often hand out zeros."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    perturb = -6
    set_option = ctypes.CDLL(None).mallopt
    set_option(perturb, 0x100)  # It fills with the complement of the low byte.
    yield
    set_option(perturb, 0)


@pytest.fixture
def as_on_gpu(monkeypatch):
    """Takes the paths of a GPU that is no Hopper. Programs are cached by shape, so a test that uses
    this needs shapes of its own."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("moe_jax.kernels.backends._mesh_device", lambda: None)


@pytest.fixture
def mosaic_on_cpu(monkeypatch):
    """Lets the `mosaic` backend run here, with only its products replaced."""
    import grouped_products

    for name in ("products", "transposed_products", "outer_product"):
        monkeypatch.setattr(f"moe_jax.kernels.gpu.hopper.{name}", getattr(grouped_products, name))


@pytest.fixture(scope="session")
def corpus_folder(tmp_path_factory):
    """Two domains of short documents that a tiny model learns quickly."""
    root = tmp_path_factory.mktemp("corpus")
    for domain, line in [("sums", "{0} + {0} = {1}\n"), ("words", "the cat {0} sat on mat {1}\n")]:
        (root / domain).mkdir()
        for i in range(40):
            (root / domain / f"{i}.txt").write_text(line.format(i, 2 * i))
    return root


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """A real Hugging Face tokenizer with 300 tokens."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = ByteLevelBPETokenizer()
    texts = [f"the cat {i} sat on mat {2 * i} and other words" for i in range(200)]
    tokenizer.train_from_iterator(texts, 300, special_tokens=["<end>"], show_progress=False)
    tokenizer.save(str(folder / "raw.json"))
    fast = PreTrainedTokenizerFast(tokenizer_file=str(folder / "raw.json"), eos_token="<end>")
    fast.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}it:"
    fast.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chatml_folder(tmp_path_factory):
    """A random model whose tokenizer adds BOS, and has a ChatML template and another EOS."""
    from helpers import random_model
    from tokenizers import ByteLevelBPETokenizer, processors
    from transformers import PreTrainedTokenizerFast

    import moe_jax

    inner = ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    texts = [f"the cat {i} sat on mat {2 * i} and other words" for i in range(200)]
    inner.train_from_iterator(texts, 300, special_tokens=special, show_progress=False)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(source := tmp_path_factory.mktemp("chatml_tokenizer"))
    folder = tmp_path_factory.mktemp("chatml")
    moe_jax.export(random_model({"model.vocab_size": 300}), folder, tokenizer=str(source))
    return folder


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer_folder):
    """A random two-layer model with that tokenizer, as a Hugging Face folder."""
    from helpers import random_model

    import moe_jax

    folder = tmp_path_factory.mktemp("model")
    moe_jax.export(random_model({"model.vocab_size": 300}), folder, tokenizer=str(tokenizer_folder))
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process. Returns its status, output and errors."""
    from moe_jax.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moe-jax", *map(str, arguments)])
        monkeypatch.setattr("moe_jax.cli.main.set_up_process", lambda: None)
        monkeypatch.setattr("moe_jax.training.allocator.keep_freed_memory", lambda: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def open_page():
    """Opens a report in Chromium, checks that it is whole and stands alone, and gives its text."""

    def open_page(path, images):
        if not shutil.which("chromium"):
            pytest.skip("all else passed, but the page needs Chromium")
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
                offline=True
            )
            events = []
            for kind in ("dialog", "pageerror", "console", "request"):
                page.on(kind, lambda event: events.append(event))
            page.goto(path.as_uri())
            assert [event.url for event in events] == [path.as_uri()]
            assert (
                page.evaluate("[...document.images].map(i => i.naturalWidth > 0)")
                == [True] * images
            )
            assert (
                page.evaluate("document.scripts.length + document.querySelectorAll('b').length")
                == 0
            )
            assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
            return page.inner_text("body")

    return open_page


@pytest.fixture
def own_registries(monkeypatch):
    """Forgets what a test registers."""
    for table in (registry.ROUTERS, registry.BALANCE_LOSSES, registry.EXPERTS, registry.FAMILIES):
        monkeypatch.setattr(table, "_entries", dict(table.entries()))
