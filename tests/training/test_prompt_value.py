"""The value of a prompt: trained at no extra pass, and read only from a model that has learnt it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import launch, makers
from verifier import Client, Scorer, Trainer
from verifier.data.example import Example
from verifier.objectives.base import unshared_targets
from verifier.objectives.prompt_value import PromptValue

RATES = {"easy": 0.75, "hard": 0.25}
ENCODE = makers.tokenizer().encode


def rendered(prompt):
    return ENCODE(f"<s><user>{prompt}<end>\n<assistant>")


def test_its_loss_is_at_the_last_token_of_the_roll_in_and_of_the_prompt(value_model):
    prompt, oracle = rendered("q"), makers.PaperModel.random()
    roll_ins, roll_outs, labels = [prompt, [*prompt, 20, 21], [30, 31]], [[40], [41, 42], [43]], [1, 0, 2]

    def loss(ids, label):
        return F.cross_entropy(makers.plain_logits(oracle, ids)[-1], torch.tensor(label)).item()

    expected = [loss(prompt, 1), (loss(prompt, 0) + loss(roll_ins[1], 0)) / 2, loss([30, 31], 2)]
    on, off = (
        Trainer.from_pretrained(value_model, prompt_value=x, p_dropout=0.0).step(roll_ins, roll_outs, labels)
        for x in (True, False)
    )
    assert on["train/prompt_loss"] == pytest.approx(sum(expected) / 3, rel=1e-5)
    assert (on["train/loss"], on["train/perf/tokens"]) == (pytest.approx(off["train/loss"]), off["train/perf/tokens"])


def test_a_prompt_ends_at_the_last_generation_prompt_of_its_own_roll_in():
    cases = [  # ids, where the roll-out starts, the positions to train
        ([5, 6, 9, 5, 6, 9, 9, 5, 6], 7, [4, 6]),
        ([9, 9, 5], 0, []),
        ([6, 9, 9, 9], 3, [2]),  # Its 6 follows the 5 of the example before.
        ([9, 5, 6, 9], 3, [2]),
    ]
    examples = [Example.of(np.array(ids), start, label=i / 4) for i, (ids, start, _) in enumerate(cases)]
    targets = unshared_targets(PromptValue("logit", np.array([5, 6])), examples)
    assert [targets.read[rows.numpy()].tolist() for rows in targets.rows.split(targets.counts.tolist())] == [
        positions for *_, positions in cases
    ]
    assert targets.labels.tolist() == [0, 0, 0.5, 0.75]


@pytest.fixture(scope="module", params=["mlp", "linear"])
def model(lm, tmp_path_factory, request):
    trainer = Trainer.from_pretrained(
        lm, prompt_value=True, head=request.param, max_lr=0.01, num_steps=80, p_dropout=0.0
    )
    for _ in range(80):
        trainer.step(["easy"] * 4 + ["hard"] * 4, list("abcdabcd"), [1, 1, 1, 0, 1, 0, 0, 0])
    trainer.save(folder := tmp_path_factory.mktemp("prompt_value"))
    return folder


def test_it_learns_each_prompts_pass_rate_and_every_route_reads_it(model, tmp_path):
    prompts = list(RATES)
    values = Scorer.from_pretrained(model).prompt_values(prompts)
    assert values == pytest.approx(list(RATES.values()), abs=0.05)
    assert Scorer.from_pretrained(model).prompt_values(list(map(rendered, prompts))) == pytest.approx(values, abs=1e-5)
    rows = [{"question": "easy", "value": "kept"}, {"messages": [{"role": "user", "content": "hard"}]}]
    data = makers.write_jsonl(tmp_path / "in.jsonl", rows)
    launch.command("score", model_path=model, data_path=data, output_path=tmp_path / "out.jsonl", prompts_only=True)
    expected = [row | {"prompt_value": pytest.approx(x, abs=1e-5)} for row, x in zip(rows, values, strict=True)]
    assert makers.read_jsonl(tmp_path / "out.jsonl") == expected
    job, url = launch.serve(model_path=model)
    try:
        assert Client(url).prompt_values(prompts) == pytest.approx(values, abs=1e-5)
    finally:
        job.kill()


def test_a_model_that_has_not_learnt_it_is_refused_with_the_flag(value_model, server, tokens_file, tmp_path, capsys):
    for scoring in (Scorer.from_pretrained(value_model), Client(server)):
        with pytest.raises(ValueError, match="--prompt-value"):
            scoring.prompt_values(["q"])
    with pytest.raises(SystemExit):
        launch.command(
            "score", model_path=value_model, data_path=tokens_file, output_path=tmp_path / "a.jsonl", prompts_only=True
        )
    assert "--prompt-value" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only ranks"):
        Trainer.from_pretrained(value_model, prompt_value=True, train_bt_model=True)
