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


_GLM = [f"<{end}{name}>" for name in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]
_GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
_CHANNELS = "<|channel|>analysis<|channel|>commentary<|channel|>final<|message|>"
DEEPSEEK = {
    name: "<\uff5c{}\uff5c>".format(f"tool {name}".replace(" ", "▁"))
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
}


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
    "glm": (_template("<tool_call></arg_key>\n<arg_value><arg_key><think>"), [], _GLM),
    "glm flash": (_template("<tool_call></arg_key><arg_value>"), _GLM, []),
    "deepseek": (_template(DEEPSEEK["sep"]), [], list(DEEPSEEK.values())),
    "deepseek r1": (_template(DEEPSEEK["sep"] + "```json"), list(DEEPSEEK.values()), []),
    "gemma": (_template("<|tool_call><channel|>"), _GEMMA, []),
    "harmony": (
        _template(_CHANNELS, ending="<|start|>assistant"),
        [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain")],
        [],
    ),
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
