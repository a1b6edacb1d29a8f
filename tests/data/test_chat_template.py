import pytest

from moe_jax.data import load_tokenizer
from moe_jax.data.chat_template import ChatTemplate
from moe_jax.errors import InputError, TooLong

TEMPLATE = """
{%- set wish = messages[0].content -%}
{%- if wish == "loop" -%}
  {%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor -%}
{%- elif wish == "memory" -%}
  {{ wish * 10**9 }}
{%- elif wish == "refuse" -%}
  {{ raise_exception("roles must alternate") }}
{%- endif -%}
{{ wish }}{{ eos_token }}"""


def test_a_template_that_never_ends_or_fills_the_memory_fails_only_its_own_call():
    def render(wish):
        return template.render([{"role": "user", "content": wish}])

    template = ChatTemplate({"default": TEMPLATE}, {"eos_token": "</s>"})
    causes = {"loop": "within 2 seconds", "memory": "MemoryError", "refuse": "must alternate"}
    for wish, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            render(wish)
        assert render("héllo") == "héllo</s>"


def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenised(tokenizer_folder, monkeypatch):
    def counted(texts, special_tokens):
        lengths.extend(map(len, texts))
        return encode(texts, special_tokens)

    tokenizer = load_tokenizer(str(tokenizer_folder))
    encode = tokenizer.encode
    lengths = []
    monkeypatch.setattr(tokenizer, "encode", counted)
    with pytest.raises(TooLong):
        tokenizer.encode_prompt("x y " * 10**6, limit=131_072)
    assert sum(lengths) < 300_000

    text = "the cat sat on mat " * 10**4
    tokens = tokenizer.encode_prompt(text)
    assert tokenizer.encode_prompt(text, limit=len(tokens)) == tokens
