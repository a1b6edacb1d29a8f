import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_jax.config import DataConfig
from moe_jax.data import Corpus, Windows, read_batch, training_rows
from moe_jax.data.holdout import Domain
from moe_jax.errors import InputError


def targets(rows):
    return [int(token) for row in rows for token in row.tokens[1 : row.lengths + 1]]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 8))
def test_windows_predict_each_token_once(sizes, seq_len):
    ends = np.cumsum(sizes)
    spans = list(zip(ends - sizes, ends, strict=True))
    windows = Windows(np.arange(ends[-1]), spans, seq_len)
    expected = [token for start, end in spans for token in range(start + 1, end)]
    assert targets(windows[i] for i in range(len(windows))) == expected


def test_weights_set_each_domains_share_of_the_rows():
    domains = [Domain("a", 0, 801, 801), Domain("b", 801, 810, 810), Domain("c", 810, 900, 900)]
    corpus = Corpus(np.arange(900), domains, "")
    rows = training_rows(corpus, DataConfig(seq_len=4, weights="*=0.5, b=1.5,c=0"), 0)
    firsts = np.array([rows[i].tokens[0] for i in range(400)])
    assert np.histogram(firsts, [0, 801, 810, 900])[0].tolist() == [100, 300, 0]
    assert len(set(firsts[firsts < 801])) == 100  # No row comes twice within its domain's epoch.
    for weights, message in [
        ("a=1", "leaves out 'b'"),
        ("*=1,d=1", "names 'd'"),
        ("a", "one weight"),
    ]:
        with pytest.raises(InputError, match=message):
            training_rows(corpus, DataConfig(seq_len=4, weights=weights), 0)


def test_each_epoch_has_all_training_rows_in_a_new_order():
    corpus = Corpus(np.arange(200), [Domain("a", 0, 81, 100), Domain("b", 100, 181, 200)], "")

    def epoch(number, seed=0):
        rows = training_rows(corpus, DataConfig(seq_len=4), seed)
        return [rows[i] for i in range(40 * number, 40 * (number + 1))]

    chex.assert_shape(read_batch(epoch(0)).tokens, (40, 5))
    first, second = targets(epoch(0)), targets(epoch(1))
    assert sorted(first) == sorted(second) == [*range(1, 81), *range(101, 181)]
    assert second != first == targets(epoch(0))
    assert targets(epoch(0, seed=1)) != first


def test_no_seed_repeats_an_epoch_of_another():
    corpus = Corpus(np.arange(201), [Domain("a", 0, 201, 201)], "")
    orders = [
        tuple(rows[row].tokens[0] for row in range(50 * epoch, 50 * epoch + 50))
        for rows in (training_rows(corpus, DataConfig(seq_len=4), seed) for seed in range(4))
        for epoch in range(4)
    ]
    assert all(sorted(order) == list(range(0, 200, 4)) for order in orders)
    assert len(set(orders)) == 16
