"""Under FSDP, weights stay in their file until they are sharded, and the model is the one that a plain load gives."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import launch, makers
from tests.data.test_loading import load
from tests.models import families
from tests.training.test_gradients import accumulate
from verifier.models.heads import Head
from verifier.models.io.storage import load_model
from verifier.objectives.outcome import Outcome
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import join_ranks
from verifier.training.config import TrainerConfig
from verifier.training.step.model_setup import load_trainable
from verifier.training.step.parallel import full_tensor
from verifier.training.trainer import Trainer


def save_lm(folder, dtype, family="qwen2"):
    """With fp32 vectors that `dtype` cannot hold, as some published files have."""
    file = (
        makers.save_lm(folder, family, **families.ON_THE_TREE[family] | {"tie_word_embeddings": False})
        / "model.safetensors"
    )
    weights = {name: x.to(dtype) if x.ndim > 1 else x + 1e-4 for name, x in load_file(file).items()}
    save_file({name: x.clone() for name, x in weights.items()}, file, {"format": "pt"})
    return folder


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_weight_is_copied_before_it_is_sharded(tmp_path, dtype):
    config = TrainerConfig.of(max_length=64, lm_loss_weight=0.1, lora_rank=2, use_dora=True)
    model = load_trainable(save_lm(tmp_path, dtype), config, mapped=True)
    maps = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    spans = [range(*(int(end, 16) for end in span.split("-"))) for span in maps]
    copied = {name for name, x in model.named_parameters() if not any(x.data_ptr() in span for span in spans)}
    assert copied == {name for name, x in model.named_parameters() if x.requires_grad}


def test_mapped_weights_are_checked_too(tmp_path):
    weights = load_file(file := save_lm(tmp_path, torch.bfloat16) / "model.safetensors")
    weights = {name: x * torch.nan if "down_proj" in name else x.clone() for name, x in weights.items()}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match="not finite"):
        load_model(tmp_path, Head(3), mapped=True)


def compare_loads(cases, data):
    with join_ranks() as ranks:
        for folder, settings in cases:
            config, results = TrainerConfig.of(max_length=256, sharding="fsdp", **settings), []
            for mapped in (False, True):
                trainer = Trainer(load_trainable(folder, config, mapped), None, Outcome(), config, ranks)
                assert trainer.model.backbone.shares
                losses = accumulate(trainer, load(data))
                trainer.optimizer.update(0.01)
                tensors = dict([*trainer.model.named_parameters(), *trainer.model.named_buffers()])
                results.append([losses, {name: full_tensor(x.detach()) for name, x in tensors.items()}])
            torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_step_from_mapped_bf16_weights_is_bit_identical(tmp_path):
    settings = {
        "qwen2": {"lora_rank": 2, "use_dora": True, "lm_loss_weight": 0.1},
        "llama": {"lm_loss_weight": 0.1, "freeze_layers": 1},
        "gemma3_text": {"lora_rank": 2},
        "qwen3_moe": {},
        "qwen3_next": {},
    }
    cases = [(save_lm(tmp_path / family, torch.bfloat16, family), own) for family, own in settings.items()]
    launch.Forked(
        3, compare_loads, cases, makers.write_jsonl(tmp_path / "data.jsonl", makers.token_rows(2, 2))
    ).succeed()
