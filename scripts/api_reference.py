"""Writes docs/api.md from the docstrings: `python scripts/api_reference.py`."""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
INTRODUCTION = """# API reference

`python scripts/api_reference.py` makes this page from the docstrings. In shapes, B is the batch,
S the sequence, T a number of tokens, D the model's width, F an expert's hidden width, V the
vocabulary, E the number of experts and K the experts for each token."""

# Each name within `moe_jax`, followed by those of its methods that are shown.
SECTIONS = {
    "Training, loading and saving": ["train", "load", "save", "export", "quantize", "upcycle"],
    "Inference and analysis": ["Generator generate stream", "evaluate", "profile", "compress"],
    "Settings": ["Config", "ModelConfig", "MoEConfig"],
    "Modules": [
        "Transformer __call__",
        "MoE forward route combine update_bias",
        "model.LayerSpec",
        "model.Mixer state_spec __call__ extend",
        "model.mixers.StateSpec",
        "model.mixers.Runs tokens",
        "model.mixers.State write_pages read_recurrent write_recurrent",
        "model.mixers.Places",
    ],
    "Extending": [
        "register_router",
        "Router logits choose losses metrics update_bias",
        "register_balance_loss",
        "routing.Decision chosen gates load mean",
        "register_expert",
        "Expert activation",
        "register_family",
        "Family prepared read_settings write_settings tensor_table stored_config stored_array",
        "checkpoints.tables.Key",
        "checkpoints.tables.Tensor",
        "checkpoints.tables.Conversion",
        "checkpoints.tables.interleaved",
        "parameters.ParamInfo",
    ],
    "Pure functions": [
        "apply_experts",
        "ExpertParams from_weights to_weights replace",
        "routing.init_router",
        "routing.route",
        "routing.Routing",
        "routing.Controls",
        "routing.auxiliary_loss",
        "parallel.make_mesh",
        "parallel.parameter_shardings",
        "parallel.apply_experts_sharded",
    ],
}

Definition = ast.FunctionDef | ast.ClassDef


def signature(function: ast.FunctionDef) -> str:
    """The parameters as they are written, without `self` and without annotations."""
    arguments = function.args
    arguments.args = [a for a in arguments.args if a.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def as_markdown(definition: Definition) -> str:
    """A Google-style docstring, with its `Args` and `Attributes` as lists."""
    text = ast.get_docstring(definition)
    if not text:
        raise ValueError(f"{definition.name} has no docstring")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Returns):$", r"**\1**\n", text)
    text = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4}", "", text)


def entry(path: str, methods: list[str]) -> list[str]:
    source = inspect.getsource(pkgutil.resolve_name(path))
    (definition,) = ast.parse(textwrap.dedent(source)).body
    own = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    called = own.get("__init__") if isinstance(definition, ast.ClassDef) else definition
    paragraphs = [f"### {path}"]
    if called:
        paragraphs.append(f"`{definition.name}{signature(called)}`")
    paragraphs.append(as_markdown(definition))
    for name in methods:
        is_property = "property" in map(ast.unparse, own[name].decorator_list)
        parameters = "" if is_property else signature(own[name])
        paragraphs += [f"#### `{definition.name}.{name}{parameters}`", as_markdown(own[name])]
    return paragraphs


def render() -> str:
    paragraphs = [INTRODUCTION]
    for title, entries in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name, *methods in map(str.split, entries):
            paragraphs += entry(f"moe_jax.{name}", methods)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
