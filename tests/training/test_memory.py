from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import makers
from tests.models import families
from tests.training.test_gradients import make_trainer
from verifier.models.attention import dispatch as attention
from verifier.models.heads import Head
from verifier.models.io.storage import load_model
from verifier.models.tree import Tree
from verifier.objectives.next_token import CHUNK
from verifier.runtime.ranks import Ranks
from verifier.training.config import TrainConfig
from verifier.training.step.memory import Hardware, estimate_memory
from verifier.training.step.recompute import RecomputePlan, wrap_layers

CPU = torch.device("cpu")
TREE = Tree(np.arange(2000) % 200, np.arange(2000), np.full(2000, 2000), CPU)


def bytes_kept(folder, **settings):
    trainer = make_trainer(folder, Ranks(0, 1, CPU), **settings)
    plan, kept = trainer.memory.plan(TREE), {}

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
    for free in (1 << 20, 1 << 28, 1 << 29, 1 << 40):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        tokens.append(estimate_memory(model, config, Hardware.of(Ranks(0, 1, gpu), torch.float32)).budget.tokens)
    assert tokens == [4096, tokens[1], pytest.approx(2 * tokens[1], rel=0.01), 65536]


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


def test_attention_is_kept_before_whole_layers_are(lm):
    memory = estimate_memory(load_model(lm, Head(3)), TrainConfig(), Hardware(1, None, False))
    plans = [replace(memory, allowance=size).plan(TREE) for size in range(0, 10**8, 10**5)]
    assert list(dict.fromkeys(plans)) == [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2)]


def test_a_gpu_sets_memory_aside_for_the_next_token_loss(lm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 30, 1 << 30))
    model, ranks = load_model(lm, Head(3)), Hardware.of(Ranks(0, 1, torch.device("cuda", 0)), torch.float32)
    plain, with_loss = (estimate_memory(model, TrainConfig(lm_loss_weight=w), ranks).allowance for w in (0, 0.1))
    assert plain - with_loss > 4 * CHUNK * model.config.vocab_size  # one chunk's logits


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "gpt_oss", "gemma4_text"])
def test_the_estimate_bounds_what_experts_and_delta_nets_keep(tmp_path, family):
    families.save(tmp_path, family, families.ON_THE_TREE[family])
    measured, layers = bytes_kept(tmp_path, activation_gib=9)
    memory = make_trainer(tmp_path, Ranks(0, 1, CPU)).memory
    assert layers == memory.layers and measured <= memory.activations(TREE) <= 6 * measured
