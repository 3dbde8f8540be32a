"""Generation decodes, samples and stops correctly, and refuses bad requests before the first token."""

import pytest
import torch
from torch.testing import assert_close

from blockport.errors import UsageError
from blockport.model.cache import EXTRA_CAPACITY, KeyValueCache
from blockport.model.generation import Sampler

BLOCKS = {
    "m": {"mixer": {"type": "mamba", "state_size": 3}, "dropout": 0.5},
    "a": {"mixer": {"type": "attention", "heads": 2, "window_size": 4, "rotary": {"type": "default"}}, "mlp": {}},
}
PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3, 5]]


@pytest.fixture
def model(make_model):
    embeddings = {"vocab_size": 23, "position_embeddings": {"enabled": True}, "num_position_embeddings": 16}
    return make_model(BLOCKS, embeddings=embeddings)


def test_a_greedy_batch_equals_each_row_recomputed_alone(model):
    for prompt, new in zip(PROMPTS, model.generate(PROMPTS, 10), strict=True):
        assert len(new) == 10
        assert model(torch.tensor([prompt + new[:-1]]))[0, len(prompt) - 1 :].argmax(-1).tolist() == new
    assert model.generate(PROMPTS, 0) == [[], [], []]


def test_rows_end_separately_at_a_stop_token(model):
    free = model.generate(PROMPTS, 10)
    stop = free[0][3]
    expected = [row[: row.index(stop)] if stop in row else row for row in free]
    assert len(set(map(len, expected))) > 1
    assert model.generate(PROMPTS, 10, stop_tokens=[stop]) == expected
    longest = max(map(len, expected))
    columns = [row + [None] * (longest - len(row)) for row in expected]
    assert list(model.stream(PROMPTS, 10, stop_tokens=[stop])) == list(map(list, zip(*columns, strict=True)))


def test_a_seed_fixes_the_sample_and_leaves_torchs_own_alone(model):
    state = torch.get_rng_state()
    first, again, other = (model.generate(PROMPTS, 8, temperature=2.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_streaming_leaves_the_callers_modes_alone(model):
    expected, steps = model.generate(PROMPTS, 5), []
    model.train().head.eval()
    for step in model.stream(PROMPTS, 5):
        assert torch.is_grad_enabled()
        assert (model.training, model.decoder[0].training, model.head.training) == (True, True, False)
        steps.append(step)
    assert torch.tensor(steps).T.tolist() == expected


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_sampling_distribution(options, shares):
    logits = torch.tensor([1.0, 4, 2, 3]).log().expand(8000, 4)
    counts = torch.bincount(Sampler(**{"temperature": 1.0, **options}).choose(logits, None)[:, 0], minlength=4)
    assert (counts > 0).tolist() == [share > 0 for share in shares]
    assert_close(counts / 8000, torch.tensor(shares) / sum(shares), rtol=0, atol=0.02)


@pytest.mark.parametrize("window", [None, 1, 6])
@torch.no_grad()
def test_the_key_value_cache_is_bounded_by_the_window(window):
    cache, keys, seen = KeyValueCache(window), torch.randn(1, 2, EXTRA_CAPACITY + 100, 3), 0
    for piece in keys.split([40, *[1] * (EXTRA_CAPACITY + 30), 30], 2):
        first = max(seen - window + 1, 0) if window else 0
        seen += piece.size(2)
        k, v, _ = cache.extend(piece, -piece, None)
        assert torch.equal(k, keys[:, :, first:seen])
        assert torch.equal(v, -k)
        held = max(buffer.untyped_storage().nbytes() for buffer in cache.buffers) / keys[:, :, 0].nbytes
        assert held <= (2 * window if window else seen + EXTRA_CAPACITY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "no prompts"),
        ({"prompts": [[1], []]}, "Prompt 1 is empty"),
        ({"prompts": [1, 2]}, "Prompt 0 must be a list of token ids"),
        ({"prompts": ["text"]}, "Prompt 0 must be a list of token ids"),
        ({"prompts": [[1, -1]]}, "Token id -1"),
        ({"prompts": [[2**70]]}, "out of range"),
        ({"max_new_tokens": 11}, "17 tokens is longer than .* 16 positions"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1.0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0.0}, "top_p"),
    ],
)
def test_bad_requests_are_refused_before_the_first_token(model, options, message):
    with pytest.raises(UsageError, match=message):
        model.stream(**{"prompts": PROMPTS, "max_new_tokens": 2, **options})


def test_logits_that_are_not_finite_are_refused(model):
    model.output_weights.data[3] = torch.nan
    with pytest.raises(UsageError, match="not finite"):
        model.generate(PROMPTS, 1)
