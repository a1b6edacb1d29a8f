"""Small tokenizers with the markers and the habits of each kind of chat template."""

from tokenizers import AddedToken, ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls or [] %}{{ call.id }} {{ call.function | tojson }}{% endfor %}"
)
_THINKING = (
    "{% if opens %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def _template(sign, tools=_TOOLS, calls=_CALLS, ending=""):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + calls + "<end>{% endfor %}"
    return f"{{# {sign} #}}{tools}{turns}assistant: {ending}"


# The template, its special tokens, and its added tokens that are not special.
KINDS = {
    "granite": (_template("<|tool_call|>", calls=""), ["<|tool_call|>"], []),
    "qwen3": (
        _template("<tool_call>", ending=_THINKING),
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "qwen3 coder": (_template("<tool_call><function="), [], ["<tool_call>", "</tool_call>"]),
    "mixtral": (_template("[TOOL_CALLS]"), ["[TOOL_CALLS]"], []),
    "magistral": (
        _template("[TOOL_CALLS][ARGS][THINK]"),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "llama": (_template('"parameters": dictionary of argument name'), [], []),
    "no tools": (_template("</think>", tools="", calls=""), [], []),
}


def save_tokenizer(kind, folder):
    template, special, added = KINDS[kind]
    inner = ByteLevelBPETokenizer()
    texts = [f'the cat {i} sat on {{"name": "mat", "arguments": {{}}}}' for i in range(50)]
    inner.train_from_iterator(texts, 290, special_tokens=["<end>", *special], show_progress=False)
    inner.add_tokens([AddedToken(name, normalized=False) for name in added])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer, eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)
