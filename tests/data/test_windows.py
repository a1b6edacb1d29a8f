"""A sample stands for all of the text."""

import collections

import numpy as np
import pytest
from corpora import write

from moe_jax.config import DataConfig
from moe_jax.data import load_tokenizer
from moe_jax.data.windows import hold_out_quarter, read_windows, resample


def sample(folder, length, max_tokens):
    data = DataConfig(path=str(folder))
    return list(read_windows(data, load_tokenizer("bytes"), length, max_tokens))


def shares(windows):
    """Of each letter, in the text that the windows stand for."""
    weights = collections.Counter()
    for window in windows:
        for token in window.tokens[1:]:
            weights[chr(token)] += window.weight
    return {letter: weight / weights.total() for letter, weight in weights.items()}


@pytest.mark.parametrize("size", [20_000, 2_000_000], ids=["tokenised whole", "thinned first"])
@pytest.mark.parametrize("names", ["a b c", "x/a y/b y/c"], ids=["files", "domains"])
def test_every_part_weighs_as_much_as_it_has_text(tmp_path, size, names):
    sizes = {"a": size, "b": 3 * size, "c": size}
    write(tmp_path, {name: name[-1] * sizes[name[-1]] for name in names.split()})
    windows = sample(tmp_path, 32, 6400)
    assert sum(len(window.tokens) - 1 for window in windows) == 6400
    expected = pytest.approx({"a": 0.2, "b": 0.6, "c": 0.2}, abs=0.06)
    assert shares(windows) == expected
    assert shares(hold_out_quarter(windows)[1]) == expected


def test_many_domains_do_not_shorten_the_windows(tmp_path):
    write(tmp_path, {f"{domain}/a.txt": "text" * 1024 + "." for domain in range(16)})
    assert [len(window.tokens) for window in sample(tmp_path, 512, 1024)] == [513, 513]


def test_a_sample_as_large_as_the_text_is_the_text(tmp_path):
    write(tmp_path, {"a/1": "one two three " * 9, "a/2": "four", "b/1": "five six " * 30})
    whole, sampled = sample(tmp_path, 16, None), sample(tmp_path, 16, 10**6)
    np.testing.assert_equal(sampled, whole)


def test_a_sample_of_a_sample_still_covers_all_of_the_text(tmp_path):
    write(tmp_path, {"a": "a" * 20_000, "b": "b" * 60_000})
    smaller = resample(sample(tmp_path, 64, 12_800), load_tokenizer("bytes"), 16, 1600)
    assert shares(smaller) == pytest.approx({"a": 0.25, "b": 0.75}, abs=0.03)
