"""What a GPU's speed depends on, counted on the stand-in: waits, uploads, operator calls and the products' dtype."""

import numpy as np
import pytest
import torch

from tests.models import families
from tests.stand_in.kernels import KERNELS, flash_forward
from tests.stand_in.tensor import OnGpu, counted
from verifier import Scorer, Trainer
from verifier.models import delta_net
from verifier.models.backbone import expert_weights
from verifier.runtime import hardware

pytestmark = pytest.mark.gpu(only="stand-in")
EXPERTS = [name for name, changes in families.ON_THE_TREE.items() if "expert" in str(changes)]
KINDS = ["qwen2", "qwen3_moe", "gpt_oss", "qwen3_5_text"]


def group(size, seed=0):
    """Roll-outs of one prompt that fork at many depths, as sampled ones do."""
    rng = np.random.default_rng(seed)
    completions = [[6 + i % 2, *rng.integers(6, 9, rng.integers(10, 30)).tolist()] for i in range(size)]
    return [[20 + seed] * 70] * size, completions, [i % 2 for i in range(size)]


def trainer_of(folder, family, **options):
    families.save(folder, family, families.ON_THE_TREE[family])
    return Trainer.from_pretrained(folder, **options)


def test_the_stand_in_refuses_to_mix_devices_and_counts_waits():
    on_gpu = torch.ones(3, device=hardware.gpu(0))
    assert isinstance(on_gpu, OnGpu)
    for other in (torch.ones(3), torch.ones(3, device=hardware.gpu(1))):
        with pytest.raises(RuntimeError, match="got tensors on"):
            on_gpu + other
    with counted() as counts:
        on_gpu.sum().item(), on_gpu[on_gpu > 0], torch.ones(3).to(on_gpu.device)
        hardware.upload(np.ones(3), on_gpu.device)
    assert (counts.syncs.total(), counts.uploads.total()) == (3, 2)


@pytest.mark.parametrize("family", KINDS)
def test_a_step_waits_twice_and_its_calls_do_not_grow_with_the_roll_outs(tmp_path, family):
    trainer, found = trainer_of(tmp_path, family), []
    for size in (2, 2, 64):  # The first step makes the optimiser's state.
        with counted() as counts:
            trainer.step(*group(size))
        found.append(counts)
    _, few, many = found
    assert many.syncs.total() == 2, many.syncs
    assert (many.uploads, many.operators) == (few.uploads, few.operators)


@pytest.mark.parametrize("cache_gib", [0, 1])
@pytest.mark.parametrize("family", KINDS)
def test_a_scoring_pass_waits_once_and_its_calls_do_not_grow_with_the_roll_outs(tmp_path, family, cache_gib):
    trainer_of(tmp_path / "lm", family).save(tmp_path / "saved")
    scorer, found = Scorer.from_pretrained(tmp_path / "saved", cache_gib=cache_gib), []
    for size in (2, 64):
        prompts, completions, _ = group(size, seed=size)
        with counted() as counts:
            scorer.score(prompts, completions)
            scorer.score(prompts, [[*ids, 9, 9] for ids in completions])  # from the cache, if there is one
        found.append(counts)
    few, many = found
    assert many.syncs.total() == 2, many.syncs
    assert (many.uploads, many.operators) == (few.uploads, few.operators)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", *EXPERTS])
def test_matrix_products_run_in_bf16(tmp_path, family):
    trainer = trainer_of(tmp_path, family)
    scorer = trainer.scorer()
    with counted() as counts:
        trainer.step(*group(4))
        scorer.score(*group(4)[:2])
    in_fp32 = {name for name, dtype, sizes in counts.products if dtype != torch.bfloat16 and 3 not in sizes}
    # Only the head's three logits are in fp32, and the state of the delta rule in plain torch.
    assert in_fp32 == ({"bmm"} if "linear_key_head_dim" in families.ON_THE_TREE[family] else set())
    assert ("_grouped_mm" in {name for name, _, _ in counts.products}) == (family in EXPERTS)
    assert {x.dtype for x in expert_weights(scorer._engine.model)} <= {torch.bfloat16}  # so no pass has to cast them


def test_a_delta_net_calls_its_kernel_as_often_for_64_roll_outs_as_for_2(tmp_path, monkeypatch):
    scorer, calls = trainer_of(tmp_path, "qwen3_5_text").scorer(), []

    def kernel(q, k, v, *, cu_seqlens, **options):
        assert len(q) == 1 and cu_seqlens.device == q.device and cu_seqlens.dtype == torch.int64
        calls[-1] += 1
        return delta_net.reference_kernel(q, k, v, cu_seqlens=cu_seqlens, **options)

    monkeypatch.setattr(delta_net, "fla_kernel", lambda: kernel)
    for size in (2, 64):
        calls.append(0)
        scorer.score(*group(size)[:2])
    assert calls == [2, 2]  # the prompt, and then all the roll-outs


def test_many_short_roll_outs_of_a_long_prompt_gather_a_bounded_number_of_keys(lm, value_model, monkeypatch):
    prompts, completions = [[7] * 300] * 200, [[6 + i, 6] for i in range(200)]
    gathered, kernel = [], torch.ops.aten._flash_attention_forward

    monkeypatch.setitem(
        KERNELS, kernel, lambda q, k, *a, **kw: gathered.append(len(k)) or flash_forward(q, k, *a, **kw)
    )
    monkeypatch.setattr(hardware.gpu_api(), "mem_get_info", lambda _: (8 << 20, 8 << 20))
    Trainer.from_pretrained(lm, micro_batch_tokens=1000).step(prompts, completions, [1] * 200)
    in_training, gathered[:] = max(gathered), []
    Scorer.from_pretrained(value_model, micro_batch_tokens=1000).score(prompts, completions)
    # The tree has 700 tokens and 60,400 keys. Each takes 256 bytes with its gradients.
    assert 3000 < in_training < (8 << 20) / 3 / 256 and 3000 < max(gathered) <= 32_000
