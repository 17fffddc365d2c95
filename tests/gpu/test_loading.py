"""A model loads as the same function on every machine."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import makers
from tests.models import families
from verifier import Scorer, Trainer
from verifier.models.io.storage import load_causal_lm
from verifier.runtime import hardware

pytestmark = pytest.mark.gpu
PROMPTS, COMPLETIONS, LABELS = zip(*makers.triples(makers.token_rows(0, 3)), strict=True)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def values(folder):
    return Trainer.from_pretrained(folder, precision="fp32").scorer().score(PROMPTS, COMPLETIONS)


def test_no_kernel_is_fetched_or_swapped_between_training_and_evaluation(lm):
    """The Hub is offline, so a fetch raises."""
    trainer = Trainer.from_pretrained(lm)

    def forwards():
        return [getattr(part.forward, "__func__", None) for part in trainer.model.modules()]

    before = forwards()
    trainer.step(PROMPTS, COMPLETIONS, LABELS)
    trainer.evaluate(PROMPTS, COMPLETIONS, LABELS)
    trainer.scorer()
    assert forwards() == before
    load_causal_lm(lm, torch.float32).to(hardware.choose_device()).train().eval()


def test_a_kernel_that_the_folder_asks_for_is_not_used(tmp_path):
    families.save(tmp_path, "qwen3_moe", families.ON_THE_TREE["qwen3_moe"])
    expected = values(tmp_path)
    change_config(tmp_path, attn_implementation="kernels-community/flash-attn3", experts_implementation="sonicmoe")
    assert values(tmp_path) == pytest.approx(expected, abs=1e-6)


def fp8(name, weight):
    """Codes, and a scale for each block of 16 by 16. Powers of two keep the products exact in any dtype."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    scales = 2.0 ** torch.randint(-9, -6, [size // 16 for size in weight.shape])
    each = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def mxfp4(name, weight):
    """Random codes of 4 bits, two to a byte, and a power of two for each 32 along the input."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-5, -3, codes.shape[:3])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * 2.0 ** exponents[..., None]
    stored = {f"{name}_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents + 127}
    return {key: x.to(torch.uint8) for key, x in stored.items()}, torch.where(codes < 8, sizes, -sizes).flatten(2).mT


@pytest.mark.parametrize(
    ("family", "quantise", "settings"),
    [("qwen3", fp8, {"weight_block_size": [16, 16], "activation_scheme": "dynamic"}), ("gpt_oss", mxfp4, {})],
)
def test_quantised_weights_give_the_values_of_the_numbers_that_they_stand_for(tmp_path, family, quantise, settings):
    for name in ("plain", "quantised"):
        families.save(tmp_path / name, family, families.ON_THE_TREE[family] | {"intermediate_size": 32})
    pairs = {name: quantise(name, x) for name, x in load_file(tmp_path / "plain/model.safetensors").items()}
    save_file({name: x.contiguous() for name, (_, x) in pairs.items()}, tmp_path / "plain/model.safetensors")
    save_file(
        {k: x for stored, _ in pairs.values() for k, x in stored.items()}, tmp_path / "quantised/model.safetensors"
    )
    change_config(tmp_path / "quantised", quantization_config={"quant_method": quantise.__name__} | settings)

    expected = values(tmp_path / "plain")
    assert values(tmp_path / "quantised") == pytest.approx(expected, abs=1e-5)
    Trainer.from_pretrained(tmp_path / "quantised").save(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    saved = Scorer.from_pretrained(tmp_path / "saved", precision="fp32")
    assert saved.score(PROMPTS, COMPLETIONS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["awq", "unheard-of"])
def test_other_quantised_weights_are_refused(tmp_path, method):
    change_config(makers.save_lm(tmp_path), quantization_config={"quant_method": method})
    with pytest.raises(ValueError, match=f"quantised with {method}"):
        values(tmp_path)


@pytest.mark.gpu(only="stand-in")
def test_a_gpu_with_no_index_stays_the_one_that_was_current_at_loading(value_model):
    def load():
        hardware.gpu_api().set_device(3)
        return Scorer.from_pretrained(value_model, device=hardware.GPU_TYPE)

    with ThreadPoolExecutor(1) as thread:
        scorer = thread.submit(load).result()
    expected = Scorer.from_pretrained(value_model, device="cpu").score(PROMPTS, COMPLETIONS)
    assert np.array(scorer.score(PROMPTS, COMPLETIONS)) == pytest.approx(expected, abs=0.02)
