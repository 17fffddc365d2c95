import numpy as np
import pytest

from tests import makers
from verifier import Scorer


def counting(scorer):
    computed = []
    scorer._engine.model.register_forward_pre_hook(lambda _, args: computed.append(int(args[0].active.sum())))
    return computed


@pytest.mark.parametrize("capacity", [2**30, 60_000, 1])
@pytest.mark.parametrize("seed", range(3))
def test_cached_values_equal_a_plain_pass_within_the_cap(value_model, capacity, seed):
    rng, plain = np.random.default_rng(seed), makers.PaperModel.from_pretrained(value_model)
    scorer = Scorer.from_pretrained(value_model, cache_gib=capacity / 2**30, micro_batch_tokens=400)
    sequences = makers.random_sequences(rng, 30, 100)
    for call in range(15):
        chosen = [(s, rng.integers(len(s))) for s in (sequences[i] for i in rng.integers(30, size=4))]
        prompts, completions = [s[:cut] for s, cut in chosen], [s[cut:] for s, cut in chosen]
        scores = scorer.details(prompts, completions, token_values=bool(call % 2))
        for score, *pair in zip(scores, prompts, completions, strict=True):
            values = score.token_values or [score.value]
            assert values == pytest.approx(makers.plain_values(plain, *pair)[-len(values) :], abs=1e-5)
        assert scorer._engine.cache.size <= capacity


@pytest.mark.parametrize("method", ["score", "token_values"])
def test_extending_or_forking_costs_only_the_new_tokens(value_model, method):
    scorer = Scorer.from_pretrained(value_model)
    computed, score = counting(scorer), getattr(scorer, method)
    score([[6] * 50], [[7] * 20])
    score([[6] * 50] * 2, [[7] * 20 + [8] * 3, [7] * 20 + [9] * 4])
    score([[6] * 50], [[7] * 10 + [9] * 5])
    score([[6] * 50], [[7] * 20])
    assert computed == [70, 7, 5]


def test_what_was_used_longest_ago_is_forgotten_first(value_model):
    scorer = Scorer.from_pretrained(value_model, cache_gib=70_000 / 2**30)  # two sequences, at 276 bytes a token
    computed = counting(scorer)
    for token in (6, 7, 6, 8, 6, 7):
        scorer.score([[token] * 99], [[9]])
    assert computed == [100, 100, 100, 100]
