"""The flags that say how tokens are drawn, which `generate` and `chat` share."""

from moe_jax.cli.flags import take
from moe_jax.config import Sampling
from moe_jax.errors import InputError
from moe_jax.schema import Fields

SAMPLING_FLAGS = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "k"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), float),
    **dict.fromkeys(("logit_bias", "stop", "stop_token_ids"), list),
    "ignore_eos": bool,
}
SAMPLING_HELP = """\
  --min_tokens    Do not end before this many tokens.
  --temperature   At 0, the likeliest token is always taken. This and the next four flags default
                  to what the model's generation_config.json says.
  --top_k         Draw only from this many of the likeliest tokens.
  --top_p         Draw only from the likeliest tokens that together have this probability.
  --min_p         Draw only from tokens with this share of the likeliest one's probability.
  --repetition_penalty  Above 1, tokens of the prompt and the answer so far become less likely.
  --frequency_penalty   Taken from a token's logit for each time that it has been generated.
  --presence_penalty    Taken from the logit of each token that has been generated.
  --logit_bias    TOKEN_ID:NUMBER, to add to that token's logit. May be repeated.
  --seed          The same seed gives the same text.
  --stop          A string that ends the text, and is left out. May be repeated. In Bash, a
                  line break is written $'\\n'.
  --stop_token_ids  The id of a token that ends the text. May be repeated.
  --ignore_eos    Go on after EOS.
  --k             Experts for each token, up to the model's own number."""


def take_sampling(given: Fields) -> Fields:
    """Moves those flags out of `given`, as checked options of `Sampling`."""
    options = take(given, SAMPLING_FLAGS)
    try:
        if "logit_bias" in options:
            pairs = (text.split(":") for text in options["logit_bias"])
            options["logit_bias"] = {int(token): float(bias) for token, bias in pairs}
    except ValueError:
        raise InputError("--logit_bias must be TOKEN_ID:NUMBER, as in 42:-5") from None
    try:
        if "stop_token_ids" in options:
            options["stop_token_ids"] = list(
                map(int, ",".join(options["stop_token_ids"]).split(","))
            )
    except ValueError:
        raise InputError("--stop_token_ids must be whole numbers") from None
    Sampling(**options)
    return options
