"""Validation runs the forward pass and the loss that training runs."""

import pytest
import torch.nn.functional as F

from tests import makers
from tests.launch import column
from verifier import Trainer
from verifier.objectives import Objective, Pairwise
from verifier.training.step import validation

BATCH = list(zip(*makers.triples(makers.token_rows(3, 6)), strict=True))
BATCH[0], BATCH[1] = [a[:1] for a in BATCH[0]], [a[1:] + b for a, b in zip(*BATCH[:2], strict=True)]


class PairsAtEveryToken(Pairwise):
    targets = Objective.targets

    def loss(self, output, targets):
        correct, failed = targets.mean(output.logits[:, 0] + output.hidden[:, 0]).view(-1, 2).unbind(1)
        return F.softplus(failed - correct)


@pytest.mark.parametrize("tokens", [1, 1000])
def test_a_loss_over_pairs_that_reads_every_token_validates_as_it_trains(lm, tokens):
    trainer = Trainer.from_pretrained(lm, objective=PairsAtEveryToken, p_dropout=0, micro_batch_tokens=tokens)
    validated = trainer.evaluate(*BATCH)
    assert validated["val/n_rollouts"] == len(BATCH[0])  # also those that are in no pair
    assert validated["val/loss"] == pytest.approx(trainer.step(*BATCH)["train/loss"], rel=1e-6)


def test_such_a_loss_validates_alike_on_two_sharded_ranks(train, tmp_path):
    flags = {"objective": f"{__name__}:PairsAtEveryToken", "num_steps": 2, "micro_batch_tokens": 30}
    alone, sharded = train(**flags), train(2, output_dir=tmp_path / "two", sharding="fsdp", **flags)
    for name in ("val/loss", "val/auroc"):
        assert len(column(alone, name)) == 2 and column(sharded, name) == pytest.approx(column(alone, name), rel=1e-4)


def test_a_large_groups_pairs_are_sampled_and_all_its_roll_outs_are_scored(lm, monkeypatch):
    seen = []

    class Counted(Pairwise):
        def loss(self, output, targets):
            seen.append(len(targets.counts) // 2)
            return super().loss(output, targets)

    trainer = Trainer.from_pretrained(lm, objective=Counted)
    batch = [[6]] * 40, [[7 + i] for i in range(40)], [0, 1] * 20
    exact, pairs = trainer.evaluate(*batch), sum(seen)
    monkeypatch.setattr(validation, "MOST_IN_ITEMS", 100)
    sampled = trainer.evaluate(*batch)
    assert (pairs, sum(seen) - pairs) == (400, 50)
    assert sampled["val/auroc_within"] == exact["val/auroc_within"]
    assert sampled["val/loss"] == pytest.approx(exact["val/loss"], rel=0.01)
