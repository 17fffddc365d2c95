"""--context-parallel on real ranks, against plain transformers and against one process."""

import sys
import types
from dataclasses import replace

import pytest
import transformers
from lambda_returns import LambdaReturns

from tests import launch, makers
from tests.data.test_loading import load
from tests.launch import Forked, column
from tests.models import families
from tests.models.test_attention import documented_varlen
from tests.models.test_backbones import check_step
from tests.training import test_next_token
from tests.training.test_gradients import CASES, accumulate, check_cases, gradients, make_trainer, write
from tests.training.test_resume import assert_same_run, kill_at_random_moments, steps_logged, stopped  # noqa: F401
from verifier import Trainer
from verifier.data.batching.load_balance import Budget
from verifier.models.attention import dispatch
from verifier.objectives import Objective
from verifier.runtime.ranks import Ranks, join_ranks

slow = pytest.mark.slow
CURVES = ("train/loss", "train/norm", "val/loss", "val/auroc", "val/brier", "val/n_rollouts")


@pytest.mark.parametrize(
    ("ranks", "context", "sharding"),
    [
        (4, 4, "ddp"),
        pytest.param(2, 2, "fsdp", marks=slow),
        *(pytest.param(*x, marks=slow) for x in [(4, 2, "fsdp"), (4, 2, "ddp"), (3, 3, "ddp")]),
    ],
)
def test_loss_and_gradients_equal_a_padded_batchs(value_model, tmp_path, ranks, context, sharding):
    """The model has 4 heads and 2 KV heads. Some trees have 3 tokens, and some ranks read none of theirs."""
    cases = CASES[1:6]
    options = {"sharding": sharding, "context_parallel": context, "activation_gib": 0.002 if ranks == 2 else 0}
    Forked(ranks, check_cases, value_model, write(tmp_path, cases), cases, **options).succeed()


def check_families(folders, **options):
    with join_ranks() as ranks:
        for folder in folders:
            stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            check_step(folder, stock, ranks, context_parallel=ranks.size, activation_gib=0, **options)


UNEVEN_HEADS = {  # On two ranks, each has three query heads of one key head and one or two of another.
    "llama": {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3},
    "qwen3_5_text": families.ON_THE_TREE["qwen3_5_text"] | {"linear_num_key_heads": 3, "linear_num_value_heads": 9},
}


@pytest.mark.parametrize(
    ("ranks", "sharding", "chosen"),
    [
        (2, "ddp", UNEVEN_HEADS | {"gpt_oss": families.ON_THE_TREE["gpt_oss"]}),
        pytest.param(4, "fsdp", {x: families.ON_THE_TREE[x] for x in ("qwen3_5_text", "qwen3_next")}, marks=slow),
        pytest.param(2, "fsdp", families.ON_THE_TREE, marks=slow),
    ],
    ids=["uneven heads and sinks", "delta nets with fewer key heads than ranks", "every family"],
)
def test_a_family_gives_stock_transformers_gradients(tmp_path, ranks, sharding, chosen):
    for family, changes in chosen.items():
        families.save(tmp_path / family, family, changes)
    Forked(ranks, check_families, [tmp_path / family for family in chosen], sharding=sharding).succeed()


class Smooth(Objective):
    """Reads the hidden states, and has a gradient that crosses from one rank's tokens to another's."""

    def loss(self, output, targets):
        same = targets.roll_outs == targets.roll_outs.roll(1)
        same[0] = False
        jumps = (output.hidden - output.hidden.roll(1, 0)).square().mean(1)
        return targets.mean(same * jumps * output.logits.softmax(1)[:, 1])


def check_against_one_process(folder, path, variants):
    with join_ranks() as ranks:
        for settings in variants:
            alone = make_trainer(folder, Ranks(0, 1, ranks.device), Budget(200), **settings)
            split = make_trainer(folder, ranks, Budget(200), context_parallel=2, **settings)
            assert accumulate(split, load(path)) == pytest.approx(accumulate(alone, load(path)), rel=1e-5)
            assert makers.relative_error(gradients(split.model), gradients(alone.model)) < 1e-5
            found, expected = split.validate(load(path)), alone.validate(load(path))
            assert not ranks.first or found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_every_objective_trains_and_validates_as_in_one_process(lm, tmp_path):
    variants = [
        {"objective": LambdaReturns, "p_dropout": 0.3},
        {"objective": Smooth, "freeze_layers": 1},
        {"train_bt_model": True, "gradient_checkpointing": False},
        {"head": "linear", "lm_loss_weight": 0.3, "prompt_value": True},
    ]
    data = makers.write_jsonl(tmp_path / "d.jsonl", makers.token_rows(0, 3, longest=60))
    Forked(2, check_against_one_process, lm, data, variants).succeed()


def check_as_on_a_gpu(folder, path, **settings):
    """Long roll-outs take all of these at once: the varlen path, bf16, chunks, and inputs kept in bf16."""
    with join_ranks() as ranks:
        exact = make_trainer(folder, Ranks(0, 1, ranks.device), precision="fp32", **settings)
        expected = accumulate(exact, load(path))
        split = make_trainer(folder, ranks, precision="bf16", context_parallel=2, sharding="fsdp", **settings)
        sys.modules["flash_attn"] = types.SimpleNamespace(flash_attn_varlen_func=documented_varlen)
        split.model.attention_kernel, dispatch.has_flash_kernel = "flash-attn", lambda *_: True
        split.memory = replace(split.memory, allowance=0, tight=0)
        assert accumulate(split, load(path)) == pytest.approx(expected, rel=0.01)
        assert makers.relative_error(gradients(split.model), gradients(exact.model)) < 0.05


@pytest.mark.parametrize("settings", [{"lm_loss_weight": 0.1}, pytest.param({"lora_rank": 2}, marks=slow)])
def test_the_gpus_path_and_the_lean_plan_work_on_split_tokens(lm, tmp_path, settings):
    data = makers.write_jsonl(tmp_path / "d.jsonl", makers.token_rows(0, 3, longest=60))
    Forked(2, check_as_on_a_gpu, lm, data, **settings).succeed()


@slow
@pytest.mark.parametrize(("tied", "sharding"), [(False, "ddp"), (True, "fsdp")])
def test_the_next_token_loss_equals_a_plain_language_models(tmp_path, tied, sharding):
    folder, paths = makers.save_lm(tmp_path / "lm", tie_word_embeddings=tied), test_next_token.write_cases(tmp_path)
    Forked(4, test_next_token.check_gradients, folder, paths, sharding=sharding, context_parallel=4).succeed()


@slow
def test_a_run_may_resume_with_another_split(train, stopped, tmp_path):  # noqa: F811
    changes = {"max_lr": 1e-2, "lm_loss_weight": 0.1}
    stopped(2, 2, **changes, context_parallel=2)
    stopped(4, 4, **changes, context_parallel=2, sharding="fsdp", micro_batch_tokens=50)
    run, unbroken = train(**changes), train(**changes, output_dir=tmp_path / "unbroken")
    for name in CURVES:
        assert column(run, name) == pytest.approx(column(unbroken, name), rel=1e-4)
    assert column(run, "train/perf/tokens")[:2] == column(unbroken, "train/perf/tokens")[:2]


@slow
def test_a_killed_run_ends_bit_identical(train, settings, tmp_path):
    changes = {"num_steps": 30, "eval_every": 4, "context_parallel": 2, "sharding": "fsdp", "p_dropout": 0.1}
    kill_at_random_moments(
        lambda: Forked(2, launch.command, "train", **settings | changes).kill, tmp_path / "run", 2, 4
    )
    assert steps_logged(tmp_path / "run") < 30
    assert_same_run(train(2, **changes), train(2, **changes, output_dir=tmp_path / "unbroken"))


def test_what_cannot_be_split_is_refused_with_the_reason(refused, lm, tmp_path):
    assert "must divide the number of ranks, which is 1" in refused(context_parallel=2)
    assert "at least 1" in refused(context_parallel=0)
    plan = {"dry_run": True, "dry_run_ranks": 8}
    assert "has a layer with 4" in refused(context_parallel=8, **plan)
    families.save(tmp_path / "lfm2", "lfm2", families.UNSHARED["lfm2"])
    assert "does not run on the prefix tree" in refused(model_path=tmp_path / "lfm2", context_parallel=2, **plan)
    with pytest.raises(ValueError, match="must divide"):
        Trainer.from_pretrained(lm, context_parallel=2)
