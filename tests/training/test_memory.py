from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from bench.simulation import PeakTracker

from tests import makers
from tests.data.test_loading import load
from tests.models import families
from tests.training.test_gradients import accumulate, gradients, make_trainer
from verifier.models.attention import dispatch as attention
from verifier.models.heads import Head
from verifier.models.io.storage import load_model
from verifier.models.tree import Tree
from verifier.objectives.next_token import CHUNK
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.step.memory import Hardware, Load, Memory, check_weights_fit, estimate_memory
from verifier.training.step.recompute import RecomputePlan, wrap_layers

CPU = torch.device("cpu")
TREE = Tree(np.arange(2000) % 200, np.arange(2000), np.full(2000, 2000), CPU)
LOAD = Load.of(TREE, [np.arange(2000)])


def bytes_kept(folder, **settings):
    trainer = make_trainer(folder, Ranks(0, 1, CPU), **settings)
    plan, kept = trainer.memory.plan(LOAD), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = trainer.model.head(trainer.model.hidden_states(TREE, np.arange(2000), recompute=plan))
    assert output.requires_grad
    return sum(kept.values()), plan.layers


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"use_dora": True, "lora_rank": 2}])
def test_as_many_layers_keep_their_activations_as_the_allowance_holds(tmp_path, family, settings):
    folder = makers.save_lm(tmp_path, family, num_hidden_layers=8, intermediate_size=160)
    (least, none), (most, every) = (bytes_kept(folder, activation_gib=gib, **settings) for gib in (0, 9))
    some_bytes, some = bytes_kept(folder, activation_gib=most / 2**30, **settings)
    assert 0 == none < some < every == 8
    assert least < some_bytes <= most
    assert bytes_kept(folder, activation_gib=0.7 * most / 2**30, **settings)[0] <= 0.7 * most


def test_a_gpus_default_micro_batch_follows_its_free_memory(lm, monkeypatch):
    gpu, config, model = torch.device("cuda", 0), TrainConfig(), load_model(lm, Head(3))
    tokens = []
    for free in (1 << 20, 1 << 27, 1 << 28, 1 << 40):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        tokens.append(estimate_memory(model, config, Hardware.of(Ranks(0, 1, gpu), torch.float32)).budget.tokens)
    assert tokens == [4096, tokens[1], pytest.approx(2 * tokens[1], rel=0.02), 65536]


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "mistral"])
def test_kept_attention_runs_once_and_changes_no_gradient(tmp_path, monkeypatch, family):
    model = load_model(makers.save_lm(tmp_path, family, num_hidden_layers=3), Head(3)).train()
    wrap_layers(model)
    attend, calls, counts, gradients = attention.blockwise_attention, [], [], []
    monkeypatch.setattr(attention, "blockwise_attention", lambda *args: calls.append(1) or attend(*args))
    for plan in (RecomputePlan(3, 3), RecomputePlan(0, 0), RecomputePlan(0, 2), RecomputePlan(1, 3)):
        calls.clear()
        gradients.append(
            torch.autograd.grad(
                model.head(model.hidden_states(TREE, np.arange(9, 99), recompute=plan)).sum(), list(model.parameters())
            )
        )
        counts.append(len(calls))
        torch.testing.assert_close(gradients[-1], gradients[0], rtol=0, atol=0)
    assert counts == [3, 6, 4, 3]


def test_weights_that_outgrow_free_memory_are_refused_unless_the_user_sets_the_allowance(lm):
    model, full = load_model(lm, Head(3)), Hardware(1, 1000, True)
    check_weights_fit(estimate_memory(model, TrainConfig.of(activation_gib=0), full), full)
    with pytest.raises(UserError, match="more than is free"):
        check_weights_fit(estimate_memory(model, TrainConfig(), full), full)


def test_masked_attention_holds_the_mask_that_is_counted(lm):
    memory = estimate_memory(load_model(lm, Head(3)), TrainConfig(), Hardware(1, 1 << 30, flash=False))
    q = torch.zeros(1, 1, len(TREE), 8)
    with PeakTracker() as tracker:
        attention.reference_attention(q, q, q, TREE, 1.0)
    assert memory.token.mask * len(TREE) ** 2 == pytest.approx(tracker.peak, rel=0.05)


def test_attention_is_kept_before_whole_layers_are(lm):
    memory = estimate_memory(load_model(lm, Head(3)), TrainConfig(), Hardware(1, None, False))
    plans = [replace(memory, allowance=size).plan(LOAD)[:2] for size in range(0, 10**8, 10**5)]
    assert list(dict.fromkeys(plans)) == [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2)]


def test_a_gpu_sets_memory_aside_for_the_next_token_loss(lm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 1 << 30))
    model, ranks = load_model(lm, Head(3)), Hardware.of(Ranks(0, 1, torch.device("cuda", 0)), torch.float32)
    plain, with_loss = (estimate_memory(model, TrainConfig.of(lm_loss_weight=w), ranks).allowance for w in (0, 0.1))
    assert plain - with_loss > 4 * CHUNK * model.config.vocab_size  # one chunk's logits


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "gpt_oss", "gemma4_text"])
def test_the_estimate_bounds_what_experts_and_delta_nets_keep(tmp_path, family):
    families.save(tmp_path, family, families.ON_THE_TREE[family])
    measured, layers = bytes_kept(tmp_path, activation_gib=9)
    memory = make_trainer(tmp_path, Ranks(0, 1, CPU)).memory
    assert layers == memory.layers and measured <= memory.activations(LOAD, memory.plan(LOAD)) <= 6 * measured


def step_under(plan, folder, data, **settings):
    """The loss, the gradients, and the most bytes that the pass added."""
    trainer = make_trainer(folder, Ranks(0, 1, CPU), p_dropout=0.2, max_length=1024, **settings)
    with patch.object(Memory, "plan", lambda *_: plan), PeakTracker() as tracker:
        (loss,) = accumulate(trainer, data)
    return loss, gradients(trainer.model), tracker.peak


@pytest.fixture
def long_row(tmp_path):
    row = {"roll_in_ids": [[6]] * 2, "roll_outs_ids": [[7, 8, 9] * 200, [8] * 3], "labels": [1, 0]}
    return load(makers.write_jsonl(tmp_path / "d.jsonl", [row]))


def test_chunks_save_memory_and_change_no_gradient(tmp_path, long_row):
    folder = makers.save_lm(tmp_path / "lm", intermediate_size=256)
    plain, chunked = (step_under(RecomputePlan(chunked=x), folder, long_row) for x in (False, True))
    assert chunked[0] == pytest.approx(plain[0], rel=1e-6)
    assert makers.relative_error(chunked[1], plain[1]) < 1e-5
    assert chunked[2] < 0.6 * plain[2]


def test_inputs_in_bf16_halve_their_memory_keep_the_loss_and_add_little_to_bf16s_error(tmp_path, long_row):
    folder = makers.save_lm(tmp_path / "lm", num_hidden_layers=4)
    exact = step_under(RecomputePlan(), folder, long_row, precision="fp32")
    plain, halved = (
        step_under(RecomputePlan(bf16_inputs=x), folder, long_row, precision="bf16") for x in (False, True)
    )
    assert halved[0] == plain[0]
    assert makers.relative_error(halved[1], exact[1]) < 1.5 * makers.relative_error(plain[1], exact[1])
    assert plain[2] - halved[2] >= 604 * 32 * (4 * 2 - 4)  # The layer at work has its input in fp32 too.


@pytest.mark.slow
@pytest.mark.parametrize("family", families.ON_THE_TREE)
def test_every_family_runs_its_leanest_plan(tmp_path, long_row, family):
    families.save(tmp_path / "lm", family, families.ON_THE_TREE[family])
    memory = make_trainer(tmp_path / "lm", Ranks(0, 1, CPU), precision="bf16", max_length=1024).memory
    leanest = replace(memory, allowance=0, tight=0).plan(LOAD)
    plain, lean = (step_under(plan, tmp_path / "lm", long_row, precision="bf16") for plan in (RecomputePlan(), leanest))
    assert lean[0] == pytest.approx(plain[0], rel=0.01)
    assert makers.relative_error(lean[1], plain[1]) < 0.05


def test_a_pass_is_lean_only_where_memory_is_short(lm):
    model = load_model(lm, Head(3))
    model.compute_dtype = torch.bfloat16
    memory = estimate_memory(model, TrainConfig.of(activation_gib=0), Hardware(1, 1 << 30, True))
    plans = [memory.plan(Load(tokens, tokens, tokens))[2:] for tokens in range(1000, 10**6, 1000)]
    assert list(dict.fromkeys(plans)) == [(False, False), (True, False), (True, True)]
