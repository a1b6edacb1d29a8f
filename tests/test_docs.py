import re

import jax
import pytest
from helpers import ROOT

from moe_jax.config import Config, flatten

EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile(EXAMPLES[name], name, "exec"), {})


def test_every_field_is_documented_with_its_default():
    page = (ROOT / "docs" / "configuration.md").read_text("utf-8")
    documented = dict(re.findall(r"^\| `([\w.]+)(?<!\.py)` \| (.*?) \|", page, re.M))
    assert documented == {name: str(value) for name, value in flatten(Config().to_dict()).items()}
