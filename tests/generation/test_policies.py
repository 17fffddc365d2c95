import numpy as np
import pytest
import torch
import transformers
from bench.sampling import sample_by_sorting

from tests import makers
from verifier import Client
from verifier.data.render.prompt_format import PromptFormat
from verifier.generation.config import GenerationConfig
from verifier.generation.policies import local
from verifier.generation.policies.base import Continuation, Request
from verifier.generation.policies.loading import open_policy
from verifier.generation.policies.local import sample
from verifier.runtime.errors import RunError, UserError

REPLY = makers.tokenizer().encode("é 42<end>")


def policy(name, **settings):
    config = GenerationConfig(policy=str(name), data_path="", output_path=None, **settings)
    return open_policy(str(name), PromptFormat(makers.tokenizer(), {}), config, torch.device("cpu"))


def test_sampling_follows_the_tempered_nucleus():
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(1000, 4)
    draws = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
    assert sample(logits, draws, 1, 1).bincount().tolist() == [100, 500, 300, 100]
    assert sample(logits, draws, 1, 0.7).bincount(minlength=4).tolist() == [0, 625, 375, 0]
    assert sample(logits, draws, 0.5, 1).bincount().tolist() == pytest.approx([28, 694, 250, 28], abs=1)


@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 0.95), (1, 0.5), (1.5, 0.999), (1, 1), (1e-60, 0.9)])
def test_a_draw_gives_the_token_that_sorting_the_whole_vocabulary_does(temperature, top_p):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(8, 6000, generator=generator)
    ties = [torch.where(noise.argsort() < count, 20.0, noise) for count in (3, 127, 128, 129, 4096, 4097)]
    masked = noise.masked_fill(noise < 3, -torch.inf)
    logits = torch.cat([noise * 8, noise * 2, noise / 10, noise * 0, (noise * 3).round(), masked, *ties])
    draws = torch.rand(len(logits), dtype=torch.float64, generator=generator)
    draws[::8] = 0
    expected = sample_by_sorting(logits, draws, temperature, top_p)
    assert torch.equal(sample(logits, draws, temperature, top_p), expected)
    alone = [sample(row[None], draw[None], temperature, top_p) for row, draw in zip(logits, draws, strict=True)]
    assert torch.equal(torch.cat(alone), expected)


def test_a_padded_batch_decodes_as_each_prompt_does_alone(lm):
    requests = [Request([7] * length, 1, 3 + length, (0,)) for length in (9, 1, 4)]
    model = transformers.AutoModelForCausalLM.from_pretrained(lm)
    with policy(lm, temperature=0) as greedy:
        for request, (made,) in zip(requests, greedy.generate(requests), strict=True):
            alone = model.generate(torch.tensor([request.ids]), max_new_tokens=request.max_tokens, do_sample=False)
            assert made.ids == alone[0, len(request.ids) :].tolist()


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_5_text", "gpt2", "mamba"])
def test_sharing_prompts_and_dropping_ended_rows_change_no_token(tmp_path, family):
    changes = {
        "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(
        makers.save_lm(tmp_path, family, **changes.get(family, {}))
    )
    requests = [Request(list(range(7, 7 + length)), 2, 14 - length, (length,)) for length in (9, 2, 5)]
    with policy(tmp_path, temperature=1, top_p=1) as batched:
        for request, made in zip(requests, batched.generate(requests), strict=True):
            for seed, (ids, _) in zip(request.seeds, made, strict=True):
                logits = model(torch.tensor([request.ids + ids[:-1]])).logits[0, len(request.ids) - 1 :].detach()
                draws = torch.from_numpy(np.random.default_rng(seed).random(len(ids)))
                assert ids == sample_by_sorting(logits, draws, 1, 1).tolist()


@pytest.mark.parametrize(
    ("precision", "large", "hardware", "dtype"),
    [("auto", 1, 1, "bfloat16"), ("auto", 0, 1, "float32"), ("auto", 1, 0, "float32"), ("fp32", 1, 1, "float32")],
)
def test_bf16_is_chosen_where_it_is_faster(lm, monkeypatch, precision, large, hardware, dtype):
    monkeypatch.setattr(local, "has_bf16", lambda _: hardware)
    monkeypatch.setattr(local, "_BF16_FROM_BYTES", 0 if large else 1 << 26)
    with policy(lm, precision=precision) as chosen:
        assert chosen.identity.endswith(f"torch.{dtype}") and chosen.generate([Request([7, 8], 2, 3, (0,))])[0][1].ids


def test_samples_follow_their_key_and_not_the_batch(lm):
    requests = [Request([7] * (1 + i % 3), 6, 60, (i,)) for i in range(6)]
    with policy(lm, concurrency=5, top_p=1) as small, policy(lm, top_p=1) as large:
        made = large.generate(requests)
        assert small.generate(requests[::-1]) == made[::-1]
    every = [one for samples in made for one in samples]
    assert len({tuple(one.ids) for one in every}) == 36
    assert {one.ended for one in every} == {True, False}
    assert all(one.ids.index(makers.END) == len(one.ids) - 1 if one.ended else len(one.ids) == 60 for one in every)


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp", "transformers"])
def test_each_kind_of_server_gives_the_same_ids(mock_server, monkeypatch, kind):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_BASE_URL", mock_server.url + "/v1")
    mock_server.kind = kind
    with policy(mock_server.url + "/v1/", concurrency=3) as served:
        ended, cut = served.generate([Request([0, 9], 10, 50, (1,)), Request([0, 9], 1, 4, (2,))])
    assert ended == [Continuation(REPLY, ended=True)] * 10
    assert cut == [Continuation(REPLY[:4], ended=False)]
    sent = mock_server.bodies[-11:]
    assert {type(body["prompt"]) for body in sent} == {str if kind == "transformers" else list}
    assert {(body["model"], body["key"]) for body in sent} == {("the-model", "Bearer secret")}
    plain = {"vllm": "top_k", "llama.cpp": "samplers", "transformers": "generation_config"}[kind]
    assert all(plain in body for body in sent)
    assert len({body["seed"] for body in sent}) == 11
    assert 1 < mock_server.busiest <= 3


@pytest.mark.parametrize("owner", ["", "http://127.0.0.1:1/v1", "https://127.0.0.1:{port}", "http://localhost:{port}"])
def test_a_key_goes_to_no_other_host_port_or_scheme_than_its_owners(mock_server, monkeypatch, owner):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_BASE_URL", owner.format(port=mock_server.server_port))
    with policy(mock_server.url):
        assert {body["key"] for body in mock_server.bodies} == {None}


@pytest.mark.parametrize(
    "form", ["http://me:hunter2@", "HTTP://me:hunter2@", "me:hunter2@", "http://me:hunter2/x@", "http://me:hunter2#x@"]
)
@pytest.mark.parametrize("status", [400, 401, 500])
def test_a_password_is_sent_and_never_printed(mock_server, form, status):
    mock_server.statuses = [status] * 6
    with pytest.raises((UserError, RunError)) as caught:
        policy(mock_server.url.replace("http://", form))
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__} {caught.value.__context__}"
    sent = {"Basic bWU6aHVudGVyMg=="} if form.lower() == "http://me:hunter2@" else set()
    assert {body["key"] for body in mock_server.bodies} == sent


@pytest.mark.parametrize("mark", "#?/")
def test_a_password_of_digits_is_not_taken_for_a_port(mock_server, mark):
    address = f"{mock_server.url}{mark}x@127.0.0.1:{mock_server.server_port}"  # The user is 127.0.0.1.
    for connect in (policy, Client):
        with pytest.raises(UserError, match="password") as caught:
            connect(address)
        assert str(mock_server.server_port) not in str(caught.value) and not mock_server.bodies


def test_a_models_name_may_hold_an_encoded_at_sign(mock_server):
    with policy(mock_server.url + "#the-model%40main"):
        assert {body["model"] for body in mock_server.bodies} == {"the-model@main"}


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_a_stated_context_under_max_length_is_refused_at_once(mock_server, kind):
    mock_server.kind, mock_server.context = kind, 300
    with pytest.raises(UserError, match=r"context of 300 tokens.*--max-length is 301"):
        policy(mock_server.url + "#the-model", max_length=301)
    with policy(mock_server.url, max_length=300):
        pass


def test_sglang_has_a_few_tokens_less_than_it_states(mock_server):
    mock_server.owner, mock_server.context = "sglang", 300
    with pytest.raises(UserError, match="pass --max-length 292"):
        policy(mock_server.url, max_length=300)


def test_an_aborted_completion_is_asked_for_again(mock_server):
    with policy(mock_server.url) as served:
        mock_server.reasons, before = ["abort", "error"], len(mock_server.bodies)
        assert served.generate([Request([9], 1, 50, (1,))]) == [[Continuation(REPLY, ended=True)]]
        assert len(mock_server.bodies) == before + 3
        mock_server.reasons = ["abort"] * 10
        with pytest.raises(RunError, match=r"'abort'.*Finished problems are kept"):
            served.generate([Request([9], 1, 50, (1,))])


def test_a_completion_that_was_ended_for_repeating_itself_is_unfinished(mock_server):
    mock_server.reply = "xxxx"
    with policy(mock_server.url) as served:
        mock_server.reasons = ["repetition"]
        ((made,),) = served.generate([Request([9], 1, 50, (1,))])
    assert made == Continuation(mock_server.tokenizer.encode("xxxx"), ended=False)


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp", "transformers"])
def test_a_roll_out_that_the_server_cuts_short_is_an_error_and_not_unfinished(mock_server, kind):
    mock_server.kind, mock_server.context, mock_server.states_context = kind, 300, False
    mock_server.reply = "x" * 400
    with policy(mock_server.url) as served:
        assert not served.generate([Request([9] * 10, 1, 290, (1,))])[0][0].ended
        with pytest.raises(UserError, match="context of 300 tokens"):
            served.generate([Request([9] * 10, 1, 350, (1,))])


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp", "transformers", "ignores stops"])
def test_a_base_model_stops_at_the_end_of_its_turn(mock_server, kind):
    mock_server.kind, mock_server.eos, mock_server.reply = kind, makers.BOS, "é 42<end><user>And 7?<s>"
    with policy(mock_server.url) as served:
        assert served.generate([Request([9], 1, 50, (1,))]) == [[Continuation(REPLY, ended=True)]]
    if kind == "vllm":
        assert mock_server.bodies[-1]["stop_token_ids"] == [makers.END]


@pytest.mark.parametrize("known_to", ["the server", "the model's folder"])
def test_another_eos_token_ends_a_roll_out_and_gains_no_second_one(mock_server, tmp_path, known_to):
    mock_server.reply = "42<tool>more<end>"
    if known_to == "the server":
        mock_server.eos = makers.TOOL
    else:
        transformers.GenerationConfig(eos_token_id=[makers.BOS, makers.TOOL]).save_pretrained(tmp_path)
    with policy(mock_server.url, tokenizer_path=str(tmp_path)) as served:
        ((made,),) = served.generate([Request([9], 1, 50, (1,))])
    assert made == Continuation(makers.tokenizer().encode("42<tool>"), ended=True)


@pytest.mark.parametrize(("kind", "kept"), [("vllm", 4), ("llama.cpp", 4), ("transformers", 2)])
def test_a_block_that_ends_inside_a_character_gains_no_replacement_character(mock_server, kind, kept):
    mock_server.kind, mock_server.reply = kind, "a 🦉<end>"
    with policy(mock_server.url) as served:
        ((made,),) = served.generate([Request([9], 1, 4, (1,))])
    assert made == Continuation(makers.tokenizer().encode("a 🦉")[:kept], ended=False)


def test_passing_faults_are_retried_and_lasting_ones_are_named(mock_server):
    request = [Request([9], 1, 50, (1,))]
    with policy(mock_server.url, request_timeout=0.3) as served:
        mock_server.statuses = [503, 429, "hang"]
        assert served.generate(request) == [[Continuation(REPLY, ended=True)]]
        for statuses, kind, message in [
            ([500] * 6, RunError, "6 times"),
            ([400], RunError, "400"),
            ([401], UserError, "API_KEY"),
        ]:
            mock_server.statuses = statuses
            with pytest.raises(kind, match=message):
                served.generate(request)
            assert not mock_server.statuses


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_server_that_does_not_sample_gets_a_warning(mock_server, capsys, temperature):
    with policy(mock_server.url, temperature=temperature):
        assert ("seems not to sample" in capsys.readouterr().out) == bool(temperature)


def test_a_server_with_another_tokenizer_is_refused(mock_server):
    mock_server.tokenizer = makers.tokenizer(split=True)
    with pytest.raises(UserError, match="--tokenizer-path"):
        policy(mock_server.url)


def test_seeds_differ_between_keys_that_differ_by_a_trailing_zero():
    assert not np.intersect1d(Request([], 4, 1, (1, 2)).seeds, Request([], 4, 1, (1, 2, 0)).seeds).size
