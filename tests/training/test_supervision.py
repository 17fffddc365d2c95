"""Loss masks, step labels and given pairs, against plain implementations."""

import re

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests import launch, makers
from tests.data.test_loading import load, save
from tests.launch import column
from tests.training.test_gradients import accumulate, gradients, make_trainer
from verifier.data.batching.load_balance import Budget
from verifier.objectives import Pairwise
from verifier.runtime.errors import UserError
from verifier.runtime.ranks import join_ranks
from verifier.training.config import TrainConfig
from verifier.training.run.setup import read_inputs

RNG = np.random.default_rng(0)
MASKED = [
    row | {"roll_outs_mask": [[*RNG.integers(2, size=len(ids) - 1).tolist(), 1][::-1] for ids in row["roll_outs_ids"]]}
    for row in makers.token_rows(1, 3, longest=40)
]
STEPS = [
    {"prompt": "q", "completions": ["One.", "So é", "Three"], "labels": [True, True, False]},
    {"prompt": "q", "completions": ["One.", "No"], "labels": [True, False]},
    {"prompt": "r", "completions": ["Yes"], "labels": [True]},
]
PAIRS = [
    {"prompt": "q", "chosen": "best", "rejected": "so-so"},
    {"prompt": "q", "chosen": "so-so", "rejected": "bad"},
    {"prompt": "r", "chosen": "a", "rejected": "bb"},
]


def ids_of(prompt, text):
    return makers.tokenizer().encode(f"<s><user>{prompt}<end>\n<assistant>{text}")


def padded(plain, sequences):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
    hidden = plain.model(ids).last_hidden_state  # Padding is on the right, where a causal model does not look.
    return ids, plain.score(hidden), plain.lm_head(hidden)


def next_token_loss(ids, predictions, positions):
    return torch.stack([F.cross_entropy(predictions[i, at - 1], ids[i, at]) for i, at in enumerate(positions)]).mean()


def masked_losses(plain):
    roll_outs, masks = makers.triples(MASKED), [mask for row in MASKED for mask in row["roll_outs_mask"]]
    ids, logits, predictions = padded(plain, [a + b for a, b, _ in roll_outs])
    positions = [len(a) + np.flatnonzero(mask) for (a, _, _), mask in zip(roll_outs, masks, strict=True)]
    losses = [-logits[i, at].log_softmax(1)[:, roll_outs[i][2]].mean() for i, at in enumerate(positions)]
    return torch.stack(losses).mean(), next_token_loss(ids, predictions, positions)


def step_losses(plain):
    sequences = [ids_of(row["prompt"], "\n\n".join(row["completions"]) + "<end>") for row in STEPS]
    ids, logits, predictions = padded(plain, sequences)
    losses = []
    for i, row in enumerate(STEPS):  # ".\n" is one token, as "." is, and "é" is two.
        steps = row["completions"]
        at = [len(ids_of(row["prompt"], "\n\n".join(steps[: n + 1]))) - 1 for n in range(len(steps))]
        losses.append(F.cross_entropy(logits[i, at], torch.tensor(row["labels"]).long()))
    written = [np.arange(len(ids_of("q", "")), len(sequence)) for sequence in sequences]
    return torch.stack(losses).mean(), next_token_loss(ids, predictions, written)


def pair_losses(plain):
    sequences = [ids_of(row["prompt"], row[side] + "<end>") for row in PAIRS for side in ("chosen", "rejected")]
    ids, logits, predictions = padded(plain, sequences)
    last = torch.stack([logits[i, len(sequence) - 1, 0] for i, sequence in enumerate(sequences)])
    written = [np.arange(len(ids_of("q", "")), len(sequence)) for sequence in sequences]
    return -F.logsigmoid(last[0::2] - last[1::2]).mean(), next_token_loss(ids, predictions, written)


def check(lm, cases):
    with join_ranks() as ranks:
        for path, losses in cases:
            trainer = make_trainer(lm, ranks, Budget(60), lm_loss_weight=0.3, train_bt_model=losses is pair_losses)
            plain = transformers.AutoModelForCausalLM.from_pretrained(lm)
            plain.score = makers.PaperModel.random(trainer.model.num_labels).score
            plain.score.load_state_dict(trainer.model.score.state_dict())
            expected = losses(plain)
            (expected[0] + 0.3 * expected[1]).backward()
            data = load(path, steps=losses is step_losses)
            validation = trainer.validate(data)
            assert not ranks.first or validation["val/loss"] == pytest.approx(expected[0].item(), rel=1e-5)
            assert accumulate(trainer, data) == pytest.approx([loss.item() for loss in expected], rel=1e-5)
            assert makers.relative_error(gradients(trainer.model), gradients(plain)) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
def test_losses_and_gradients_equal_a_padded_batchs(lm, tmp_path, ranks):
    datasets.Dataset.from_list(MASKED).to_parquet(tmp_path / "in_place.parquet")
    kinds = {masked_losses: MASKED, step_losses: STEPS, pair_losses: PAIRS}
    cases = [(makers.write_jsonl(tmp_path / f"{f.__name__}.jsonl", rows), f) for f, rows in kinds.items()]
    launch.Forked(ranks, check, lm, [*cases, (tmp_path / "in_place.parquet", masked_losses)]).succeed()


def test_metrics_count_only_what_the_policy_wrote(train, tmp_path):
    run = train(data_path=(data := makers.write_jsonl(tmp_path / "d.jsonl", MASKED)), validation_data_path=data)
    plain, masks = makers.PaperModel.from_pretrained(run / "model_6"), [m for r in MASKED for m in r["roll_outs_mask"]]
    errors = [
        (makers.plain_values(plain, a, b) - (label == 1))[np.flatnonzero(mask)]
        for (a, b, label), mask in zip(makers.triples(MASKED), masks, strict=True)
    ]
    assert column(run, "val/brier")[-1] == pytest.approx(np.mean(np.concatenate(errors) ** 2), abs=1e-5)


@pytest.mark.parametrize(
    ("steps", "said"), [(False, "as separate roll-outs.*--steps"), (True, "as the steps.*--steps")]
)
def test_train_says_how_it_read_a_list_of_completions(train, tmp_path, capsys, steps, said):
    data = makers.write_jsonl(tmp_path / "d.jsonl", STEPS)
    run = train(data_path=data, validation_data_path=data, steps=steps, num_steps=1)
    assert len(re.findall(said, capsys.readouterr().out)) == 1
    assert column(run, "val/n_rollouts") == [3 if steps else 6] * 2


def test_a_given_pair_is_never_paired_with_another_row(tmp_path, refused, lm):
    data = load(path := makers.write_jsonl(tmp_path / "d.jsonl", PAIRS))
    sampler = Pairwise().sampler(data.sampler_index, 6, 4, seed=0)
    for step in range(1, 9):
        drawn = [[data.example(i).ids.tolist() for i in pair] for pair in sampler.batch(step)]
        wanted = [[ids_of(row["prompt"], row[side] + "<end>") for side in ("chosen", "rejected")] for row in PAIRS]
        assert sorted(drawn) == sorted(wanted)
    assert "use --train-bt-model" in refused(data_path=path, train_bt_model=False)
    chosen = read_inputs(TrainConfig.of(data_path=str(path)), lm)
    assert (type(chosen.objective).__name__, chosen.config.model.num_labels) == ("Pairwise", 1)


def test_whole_chats_give_the_rows_of_their_prompts_and_replies(tmp_path):
    def chat(prompt, reply):
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]

    def fingerprint(rows):
        return load(makers.write_jsonl(tmp_path / "d.jsonl", rows)).fingerprint

    as_chats = [{side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in PAIRS]
    assert (
        fingerprint(as_chats)
        == fingerprint([a | b for a, b in zip(PAIRS, as_chats, strict=True)])
        == fingerprint(PAIRS)
    )
    flat = {"prompt": "q", "completion": "a", "label": 1}
    assert fingerprint([{"messages": chat("q", "a"), "label": 1}]) == fingerprint([flat])


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("mask", [[[1]], [[1, 2]], [[1, 1], [1, 1]], [[1, None]]])
def test_a_mask_that_does_not_fit_is_refused_with_its_row(tmp_path, form, mask):
    row = {"roll_in_ids": [[6]], "roll_outs_ids": [[7, 8]], "labels": [1], "roll_outs_mask": [[0, 1]]}
    with pytest.raises(UserError, match=r"row \d: .*roll_outs_mask"):
        load(save([row, row | {"roll_outs_mask": mask}], tmp_path, form))


def test_turns_in_separate_rows_share_their_history(train, tmp_path):
    turns = [[20 + turn] * 10 for turn in range(4)]
    rows = [
        {
            "roll_in_ids": [[6, *np.ravel(turns[:i]).tolist()]],
            "roll_outs_ids": [turns[i]],
            "labels": [1],
            "episode": "a",
        }
        for i in range(4)
    ]
    data = makers.write_jsonl(tmp_path / "d.jsonl", rows)
    run = train(data_path=data, problem_key="episode", eval_every=0, total_batch_size=4, micro_batch_tokens=41)
    assert column(run, "train/perf/tokens")[0] == 41
