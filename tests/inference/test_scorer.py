import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests import agent, launch, makers
from tests.makers import END
from verifier import Scorer
from verifier.inference.engine import micro_batches


@pytest.fixture(scope="module")
def plain(value_model):
    return makers.PaperModel.from_pretrained(value_model)


@pytest.fixture
def scorer(value_model):
    return Scorer.from_pretrained(value_model)


@pytest.mark.parametrize("budget", [1, 200, 10_000])
def test_values_equal_a_plain_pass_in_any_order_and_company(value_model, plain, budget):
    triples = makers.triples(makers.token_rows(0, 6, longest=200))
    prompts, completions, _ = zip(
        *(triples[i] for i in np.random.default_rng(0).permutation(len(triples))), strict=True
    )
    scorer = Scorer.from_pretrained(value_model, micro_batch_tokens=budget)
    expected = [makers.plain_values(plain, *pair) for pair in zip(prompts, completions, strict=True)]
    assert scorer.score(prompts, completions) == pytest.approx([row[-1] for row in expected], abs=1e-5)
    assert np.concatenate(scorer.token_values(prompts, completions)) == pytest.approx(
        np.concatenate(expected), abs=1e-5
    )


def test_text_is_scored_as_the_template_renders_it(scorer, plain):
    ids = makers.tokenizer().encode("<s><user>2+2?<end>\n<assistant>4<end>")
    classes = makers.plain_logits(plain, ids).softmax(-1).tolist()
    ended, still_open = scorer.probabilities(["2+2?"] * 2, ["4"] * 2, finished=[True, False])
    assert ended == pytest.approx(classes[-1], abs=1e-5)
    assert still_open == pytest.approx(classes[-2], abs=1e-5)


def test_an_eos_inside_the_ids_is_not_taken_for_padding(scorer, plain):
    expected = makers.plain_values(plain, [9], [END, 7, 8, END])
    assert scorer.score([[9]], [[END, 7, 8, END]]) == pytest.approx([expected[3]], abs=1e-5)


def test_one_label_gives_a_sigmoid(tmp_path):
    (plain := makers.PaperModel.random(num_labels=1)).save_pretrained(tmp_path)
    value = makers.plain_values(plain, [9], [8])[0]
    (score,) = Scorer.from_pretrained(tmp_path).details([[9]], [[8]])
    assert (score.value, *score.probabilities) == pytest.approx((value, 1 - value, value), abs=1e-5)


def test_shared_prefixes_are_found_whatever_the_order():
    sequences = [np.array([prompt] * 40 + [reply] * 5) for reply in range(4) for prompt in (7, 8, 9)]
    assert sorted(map(sorted, micro_batches(sequences, 100))) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_threads_get_their_own_values(scorer, value_model):
    alone = Scorer.from_pretrained(value_model, cache_gib=0)
    calls = [([f"q{i}"] * 3, [f"{i} {j}" * (i + 1) for j in range(3)]) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: scorer.score(*call), calls))
    np.testing.assert_allclose(together, [alone.score(*call) for call in calls], atol=1e-5)


def fork_during_a_call(folder):
    torch.set_num_threads(2)
    scorer, call = Scorer.from_pretrained(folder), ([[9] * 2000], [[7]])
    expected = scorer.score(*call)  # which starts this thread's OpenMP team
    inside, release = threading.Event(), threading.Event()

    def hold(*_):
        if not inside.is_set():
            inside.set()
            release.wait()

    def in_child():
        assert scorer.score(*call) == pytest.approx(expected, abs=1e-5)

    scorer._engine.model.register_forward_pre_hook(hold)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(scorer.score, [[8]], [[7]])
        inside.wait()
        multiprocessing.current_process().daemon = False  # so that it may have a child
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        release.set()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_child_forked_during_a_call_can_score(value_model):
    launch.Forked(1, fork_during_a_call, value_model).succeed()


def test_roll_outs_that_differ_only_past_the_limit_are_never_silently_tied(value_model, plain):
    prompts, completions = [[9], [9], [9], [9] * 4], [[7, 7, 7, 6], [7, 7, 7, 8], [7], [7]]

    def load(**options):
        return Scorer.from_pretrained(value_model, max_length=4, **options)

    with pytest.raises(ValueError, match="item 0: 5 tokens"):
        load().score(prompts, completions)
    assert [value is None for value in load(overlong="skip").score(prompts, completions)] == [True, True, False, True]
    cut = load(overlong="truncate").details(prompts, completions)
    assert [score and score.truncated for score in cut] == [True, True, False, None]
    endings = [makers.plain_values(plain, [9], [7, 7, last])[-1] for last in (6, 8)]
    assert [score.value for score in cut[:2]] == pytest.approx(endings, abs=1e-5)
    with pytest.warns(UserWarning, match="2 completions were truncated"):
        load(overlong="truncate").score(prompts, completions)


@pytest.mark.parametrize(
    ("prompts", "completions", "message"),
    [
        ("ab", "cd", "must be lists"),
        (["a"], [], "1 prompts and 0 completions"),
        (["a", "a"], ["b", None], "item 1: expected text"),
        ([[9]], [[]], "no token"),
        ([[9]], [[999]], "outside the vocabulary"),
        (["a"], [[{"role": "user", "content": "b"}]], "must start with an assistant"),
    ],
)
def test_what_cannot_be_scored_raises(scorer, prompts, completions, message):
    with pytest.raises(ValueError, match=message):
        scorer.score(prompts, completions)


def test_a_non_finite_value_raises(scorer):
    scorer._engine.model.score[2].weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        scorer.score(["a"], ["b"])


def test_running_out_of_memory_splits_the_batch(scorer):
    prompts, completions = [[i] * 10 for i in range(9)], [[7]] * 9
    expected = scorer.score(prompts, completions)
    scorer._engine.cache.clear()

    def small_device(_, args):
        if len(args[0]) > 25:
            raise torch.OutOfMemoryError

    scorer._engine.model.register_forward_pre_hook(small_device)
    assert scorer.score(prompts, completions) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(RuntimeError, match="does not fit"):
        scorer.score([[9] * 30], [[7]])


def test_a_plain_lm_is_refused(lm):
    with pytest.raises(ValueError, match="no trained value head"):
        Scorer.from_pretrained(lm)


def test_the_papers_checkpoint_needs_a_tokenizer_for_text(tmp_path, scorer, lm):
    makers.PaperModel.random().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="--tokenizer-path"):
        Scorer.from_pretrained(tmp_path).score(["a"], ["b"])
    assert Scorer.from_pretrained(tmp_path, tokenizer_path=lm).score(["a"], ["b"]) == scorer.score(["a"], ["b"])


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, verifier; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_values(value_model):
    prompts, completions, _ = zip(*makers.triples(makers.token_rows(0, 6, longest=200)), strict=True)
    cpu, gpu = (Scorer.from_pretrained(value_model, device=d).score(prompts, completions) for d in ("cpu", None))
    assert gpu == pytest.approx(cpu, abs=0.02)


def test_a_step_is_read_at_the_token_that_holds_its_last_character(scorer, plain):
    encode = makers.tokenizer().encode
    values = makers.plain_values(plain, encode("<s><user>q<end>\n<assistant>"), encode("é.\n\nbc\n\nd"))
    # é is two tokens, and the full stop is one with the newline after it.
    assert scorer.step_values(["q"], [["é.", "bc", "d"]]) == [pytest.approx([values[i] for i in (2, 5, 8)], abs=1e-5)]


def test_offsets_give_each_tokens_characters(scorer):
    (score,) = scorer.details(["q"], ["é.\nb"], offsets=True, token_values=True)
    assert score.offsets == [(0, 1), (0, 1), (1, 3), (3, 4), (4, 4)]
    assert len(score.token_values) == 5


def test_steps_past_the_length_limit_are_left_out_with_a_warning(value_model):
    with pytest.warns(UserWarning, match="truncated"):
        scorer = Scorer.from_pretrained(value_model, max_length=9, overlong="truncate", truncation="end")
        (values,) = scorer.step_values(["q"], [["a", "b"]])
    assert len(values) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": agent.TOOLS[0]}, "tools must be"),
        ({"tools": [agent.TOOLS] * 2}, "each of the 1 prompts"),
        ({"chat_template_kwargs": "{}"}, "must be a dict"),
        ({"steps": True}, "item 0: steps must be"),
        ({"offsets": True}, "item 0: offsets count characters"),
    ],
)
def test_options_of_the_wrong_shape_are_refused(scorer, options, message):
    with pytest.raises(ValueError, match=message):
        scorer.details(["q"], [[7, 8]], **options)


def test_a_scorer_takes_a_prompt_suffix_and_template_options_for_all_calls(tmp_path):
    scorer = Scorer.from_pretrained(
        agent.save_model(tmp_path), prompt_suffix=" Now.", chat_template_kwargs=agent.NO_THINKING
    )
    expected = agent.value(tmp_path, messages=[{"role": "user", "content": "Roll. Now."}], **agent.NO_THINKING)
    assert scorer.score(["Roll."], ["Five."]) == pytest.approx([expected], abs=1e-5)
    assert scorer.adds_to_prompts()
