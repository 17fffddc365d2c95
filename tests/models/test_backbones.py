"""Each family's loss, gradients and values against stock transformers, one sequence at a time."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import launch, makers
from tests.data.test_loading import load
from tests.launch import column
from tests.models import families
from tests.training.conftest import settings, train  # noqa: F401
from tests.training.test_gradients import accumulate, gradients, make_trainer
from tests.training.test_resume import assert_same_run
from verifier import Client, Scorer, Trainer
from verifier.data.batching.load_balance import Budget
from verifier.models import backbone
from verifier.models.attention import dispatch as attention
from verifier.models.heads import Head
from verifier.models.io.storage import load_model
from verifier.runtime.ranks import Ranks, join_ranks

ROWS = makers.token_rows(2, 2, longest=90)
ROLL_OUTS = makers.triples(ROWS)
QUICK = {*list(families.ON_THE_TREE)[:7], "llama4_text", "lfm2", "gemma2", "phi3", "qwen3_5", "gemma3"}
CASES = [
    *((name, changes, True) for name, changes in families.ON_THE_TREE.items()),
    *((name, changes, False) for name, changes in families.UNSHARED.items()),
    *((name, None, name != "llama4") for name in families.VISION),
]


def text_model(stock):
    found = stock.get_decoder() if hasattr(stock.config, "text_config") else stock.base_model
    return found.model if hasattr(found, "lm_head") else found


def stock_logits(stock, head, roll_in, roll_out):
    return head(
        text_model(stock)(input_ids=torch.tensor([[*roll_in, *roll_out]]), use_cache=False)[0][0, len(roll_in) :]
    )


def check_step(folder, stock, ranks, **options):
    trainer = make_trainer(folder, ranks, Budget(2000), max_length=1024, **options)
    head = makers.PaperModel.random(hidden_size=trainer.model.backbone.width).score
    head.load_state_dict(dict(weights_of(trainer.model.score)))
    losses = [F.cross_entropy(x := stock_logits(stock, head, a, b), torch.full([len(x)], y)) for a, b, y in ROLL_OUTS]
    (expected := torch.stack(losses).mean()).backward()
    data = load(makers.write_jsonl(folder / f"{ranks.rank}.jsonl", ROWS))
    assert accumulate(trainer, data) == pytest.approx([expected.item()], rel=1e-5)
    wanted = {f"model.{name}": x.grad for name, x in text_model(stock).named_parameters() if x.grad is not None}
    assert makers.relative_error(gradients(trainer.model), wanted) < 1e-5
    return trainer, head


def weights_of(module):
    return [(name, x.full_tensor() if hasattr(x, "full_tensor") else x) for name, x in module.state_dict().items()]


@pytest.mark.parametrize(
    ("family", "changes", "shares"),
    [
        pytest.param(*case, id=f"{case[0]}-{case[2]}", marks=[pytest.mark.slow] * (case[0] not in QUICK))
        for case in CASES
    ],
)
def test_a_family_trains_and_scores_as_stock_transformers_does(tmp_path, family, changes, shares):
    stock = families.save(tmp_path / "lm", family, changes)
    trainer, head = check_step(tmp_path / "lm", stock, Ranks(0, 1, torch.device("cpu")), activation_gib=0)
    assert trainer.model.backbone.shares == shares, trainer.model.backbone.unshared_because

    trainer.save(tmp_path / "saved")
    assert "vision_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    scorer = Scorer.from_pretrained(tmp_path / "saved", max_length=1024)
    for chosen in (ROLL_OUTS[::2], ROLL_OUTS):  # the second time, partly from the KV cache
        found = scorer.token_values([a for a, _, _ in chosen], [b for _, b, _ in chosen])
        expected = [stock_logits(stock, head, a, b).softmax(1)[:, 1].detach() for a, b, _ in chosen]
        assert np.concatenate(found) == pytest.approx(np.concatenate(expected), abs=1e-5)
    launch.command(
        "train",
        model_path=tmp_path / "lm",
        data_path=tmp_path / "lm/0.jsonl",
        dry_run=True,
        num_steps=1,
        max_length=1024,
    )


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in [*families.ON_THE_TREE, "qwen3_5", "mamba"]],
)
def test_the_layers_that_are_kept_compute_what_they_did(tmp_path, family):
    stock = families.save(tmp_path / "lm", family, (families.UNSHARED | families.ON_THE_TREE).get(family))
    if family in ("gemma4_text", "mamba"):
        with pytest.raises(ValueError, match="--keep-layers is not known"):
            Trainer.from_pretrained(tmp_path / "lm", keep_layers=1)
        return
    (trainer := Trainer.from_pretrained(tmp_path / "lm", keep_layers=1, max_length=1024)).save(tmp_path / "saved")
    text = text_model(stock)
    (text.h if family == "gpt2" else text.layers)[1].forward = lambda hidden, *_, **__: hidden
    roll_in, roll_out, _ = ROLL_OUTS[0]
    expected = stock_logits(stock, trainer.model.score, roll_in, roll_out).softmax(1)[:, 1].detach()
    (found,) = Scorer.from_pretrained(tmp_path / "saved").token_values([roll_in], [roll_out])
    assert found == pytest.approx(expected.numpy(), abs=1e-5)


def test_every_family_on_the_tree_is_tested_and_in_the_docs():
    tested = {*families.ON_THE_TREE, *(text for text, *_ in families.VISION.values())} - {"llama4_text"}
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert tested == backbone.TREE_FAMILIES and all(f"`{name}`" in page for name in tested)


def test_a_family_whose_layers_hide_their_window_runs_unshared_and_says_so_once(tmp_path, monkeypatch, capsys):
    families.save(tmp_path, "olmo3", families.MIXED | {"sliding_window": 4096})
    attend = attention._tree_attention
    monkeypatch.setattr(
        attention, "_tree_attention", lambda *args, **more: attend(*args, **more | {"sliding_window": None})
    )
    assert not any(load_model(tmp_path, Head(3)).backbone.shares for _ in range(2))
    assert capsys.readouterr().out.count("one roll-out at a time") == 1


def test_the_probe_hands_no_cpu_tensor_to_an_installed_gpu_kernel(tmp_path, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    @functools.wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def as_in_transformers_5_17(*_, **__):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    families.save(tmp_path, "qwen3_5_text", families.ON_THE_TREE["qwen3_5_text"])
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", as_in_transformers_5_17)
    assert load_model(tmp_path, Head(3)).backbone.shares


def check_on_ranks(folder, stock, sharding):
    with join_ranks() as ranks:
        check_step(
            folder,
            stock.from_pretrained(folder, attn_implementation="eager"),
            ranks,
            sharding=sharding,
            activation_gib=0,
        )


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_two_ranks_give_the_same_gradients_even_where_an_expert_gets_no_token(tmp_path, family, sharding):
    changes = (families.ON_THE_TREE | families.UNSHARED)[family] | ({"num_experts": 256} if "moe" in family else {})
    stock = families.save(tmp_path, family, changes)
    if "moe" in family:
        sum(stock_logits(stock, torch.sum, a, b) for a, b, _ in ROLL_OUTS).backward()
        assert not stock.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1).all()
    launch.Forked(2, check_on_ranks, tmp_path, type(stock), sharding).succeed()


@pytest.mark.parametrize(
    ("family", "sharding"),
    [("qwen3_5", "ddp"), pytest.param("qwen3_5", "fsdp", marks=pytest.mark.slow), ("lfm2", "ddp")],
)
def test_a_recurrent_backbone_resumes_exactly_on_two_ranks_and_is_served(train, settings, tmp_path, family, sharding):  # noqa: F811
    families.save(tmp_path / "lm", family, families.UNSHARED.get(family))
    flags = {"model_path": tmp_path / "lm", "sharding": sharding, "activation_gib": 0, "disable_lr_schedule": True}
    flags |= {"lm_loss_weight": 0.1, "num_steps": 4}
    if sharding == "fsdp":
        process = launch.torchrun("train", *launch.on_loopback(2), **settings | flags | {"num_steps": 2})
        assert "Finished 2 steps" in process.communicate(timeout=180)[0]
    else:
        train(2, **flags | {"num_steps": 2})
    assert_same_run(run := train(2, **flags), train(2, **flags, output_dir=tmp_path / "unbroken"))
    assert column(run, "train/perf/tokens_saved")[0] > 0 or family == "lfm2"
    job, url = launch.serve(model_path=run)
    try:
        pairs = [a for a, _, _ in ROLL_OUTS], [b for _, b, _ in ROLL_OUTS]
        assert Client(url).score(*pairs) == pytest.approx(Scorer.from_pretrained(run).score(*pairs), abs=1e-5)
    finally:
        job.kill()


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)])
def test_search_runs_with_a_policy_and_a_value_model_of_the_family(tmp_path, family):
    families.save(tmp_path / "lm", family, families.UNSHARED.get(family))
    Trainer.from_pretrained(tmp_path / "lm").save(tmp_path / "value")
    data = makers.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "2+2?"}])
    flags = {"num_blocks": 4, "block_size": 3, "max_length": 20, "grader": "exact", "output_path": tmp_path / "o.jsonl"}
    launch.command("search", policy=tmp_path / "lm", model_path=tmp_path / "value", data_path=data, **flags)
    assert len(makers.read_jsonl(tmp_path / "o.jsonl")[0]["value"]) == 2


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "gemma4_text"])
def test_bf16_and_lora_follow_fp32_and_frozen_experts_are_named(tmp_path, capsys, family):
    families.save(tmp_path, family, families.ON_THE_TREE[family])
    batch, options = tuple(zip(*ROLL_OUTS, strict=True)), {"lora_rank": 2, "p_dropout": 0}
    exact, fast = (Trainer.from_pretrained(tmp_path, precision=kind, **options) for kind in ("fp32", "bf16"))
    assert fast.step(*batch)["train/loss"] == pytest.approx(exact.step(*batch)["train/loss"], rel=0.02)
    assert fast.scorer().score(*batch[:2]) == pytest.approx(exact.scorer().score(*batch[:2]), abs=0.02)
    assert ("LoRA does not reach the experts" in capsys.readouterr().out) == (family != "gemma4_text")


def test_yarn_in_the_config_raises_the_position_limit_and_stays_on_the_tree(tmp_path):
    path = makers.save_lm(tmp_path, "qwen3", max_position_embeddings=40) / "config.json"
    assert backbone.position_limit(load_model(tmp_path, Head(3)).config) == 40
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_scaling": yarn}))
    model = load_model(tmp_path, Head(3), max_length=128)
    assert backbone.position_limit(model.config) == 128 and model.backbone.shares
