"""--lm-loss-weight against a plain language model, one sequence at a time."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from tests import launch, makers
from tests.data.test_loading import load
from tests.launch import column, weights
from tests.training.test_gradients import OVERLAPPING, UNEVEN, accumulate, gradients, make_trainer
from verifier.data.batching.load_balance import Budget
from verifier.models.io.storage import load_lm_head, load_model
from verifier.objectives import next_token
from verifier.runtime.ranks import join_ranks
from verifier.training.step.parallel import full_tensor


def plain_lm_loss(plain, roll_in, roll_out):
    ids, first = torch.tensor([*roll_in, *roll_out]), max(1, len(roll_in))
    return F.cross_entropy(plain(ids[None]).logits[0, first - 1 : -1], ids[first:])


def check_gradients(folder, paths, tolerance=1e-5, **settings):
    next_token.CHUNK, before = 7, next_token.CHUNK
    with join_ranks() as ranks:
        for path in paths:
            trainer = make_trainer(folder, ranks, Budget(100), lm_loss_weight=0.3, **settings)
            model, triples = trainer.model, makers.triples(makers.read_jsonl(path))
            plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
            plain.score = makers.PaperModel.random().score
            plain.score.load_state_dict({name: full_tensor(x) for name, x in model.score.state_dict().items()})
            lm_loss = torch.stack([plain_lm_loss(plain, a, b) for a, b, _ in triples]).mean()
            expected = torch.stack([makers.padded_loss(plain, triples), lm_loss])
            (expected[0] + 0.3 * expected[1]).backward()

            assert accumulate(trainer, load(path)) == pytest.approx(expected.tolist(), rel=tolerance)
            assert makers.relative_error(gradients(model), gradients(plain)) < tolerance
    next_token.CHUNK = before


def write_cases(folder):
    cases = [OVERLAPPING, UNEVEN[:1], makers.token_rows(0, 3, longest=60)]
    return [makers.write_jsonl(folder / f"{i}.jsonl", rows) for i, rows in enumerate(cases)]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_both_losses_and_their_gradients_are_exact_where_a_token_has_several_successors(
    tmp_path, tied, ranks, sharding
):
    folder = makers.save_lm(tmp_path / "lm", tie_word_embeddings=tied)
    launch.Forked(ranks, check_gradients, folder, write_cases(tmp_path), sharding=sharding).succeed()


def test_no_tensor_of_all_tokens_by_the_vocabulary_is_made():
    hidden, vocabulary = torch.randn(20_000, 4, requires_grad=True), torch.randn(500, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        targets, shares = torch.zeros(20_000, dtype=torch.long), torch.ones(20_000)
        next_token.next_token_loss(hidden, vocabulary, targets, shares, torch.float32).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 20_000 * 500 * 4 / 10


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"train_bt_model": True}])
def test_a_run_logs_a_falling_loss_and_resumes_exactly(train, lm, tmp_path, changes):
    changes = changes | {"lm_loss_weight": 1, "disable_lr_schedule": True, "max_lr": 1e-2}
    unbroken = train(output_dir=tmp_path / "unbroken", **changes)
    train(num_steps=2, **changes)
    resumed = train(**changes)
    assert column(resumed, "train/lm_loss") == column(unbroken, "train/lm_loss")
    assert column(resumed, "train/lm_loss")[-1] < column(resumed, "train/lm_loss")[0]
    frozen = torch.equal(weights(resumed / "model_6")["lm_head.weight"], weights(lm)["lm_head.weight"])
    assert frozen == ("lora_rank" in changes)
    assert load_model(resumed / "model_6").lm_head is None


def test_a_model_that_cannot_predict_tokens_exactly_is_refused(refused, value_model, tmp_path):
    assert "needs lm_head.weight" in refused(model_path=value_model, lm_loss_weight=1)
    scaled = makers.save_lm(tmp_path / "granite", "granite", logits_scaling=8.0)
    assert "one matrix product" in refused(model_path=scaled, lm_loss_weight=1)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_stored_output_layer_overrules_a_tied_config_only_where_it_differs(tmp_path, scale):
    stored = weights(makers.save_lm(tmp_path, tie_word_embeddings=True))
    output = scale * stored["model.embed_tokens.weight"]
    save_file({name: x.clone() for name, x in stored.items()} | {"lm_head.weight": output}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    head = load_lm_head(tmp_path)
    assert head is None if scale == 1 else torch.equal(head.weight, output)
