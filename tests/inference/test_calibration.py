import json

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests import launch, makers
from verifier import Scorer
from verifier.evaluation.metrics import fit_temperature


@pytest.mark.parametrize("true", [0.5, 3])
def test_the_temperature_is_logistic_regressions_with_each_roll_out_counting_alike(true):
    rng = np.random.default_rng(0)
    odds = rng.normal(size=2000)
    targets = (rng.random(2000) < 1 / (1 + np.exp(-odds / true))).astype(float)
    slope = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-9).fit(odds[:, None], targets).coef_.item()
    rows = [np.full(1 + 200 * int(y), x) for x, y in zip(odds, targets, strict=True)]
    assert fit_temperature(rows, targets) == pytest.approx(1 / slope, rel=1e-4)


def test_one_outcome_gives_no_temperature():
    assert fit_temperature([np.ones(3)] * 2, np.ones(2)) is None


def test_outcomes_that_the_values_part_perfectly_give_no_temperature():
    assert fit_temperature([np.full(3, -1.0), np.full(3, 1.0)], np.array([0.0, 1.0])) is None


def test_evaluate_refuses_to_calibrate_values_that_it_does_not_make(tokens_file, tmp_path, capsys):
    with pytest.raises(SystemExit):
        launch.command("evaluate", data_path=tokens_file, output_dir=tmp_path, calibrated=True)
    assert "--calibrated applies while scoring" in capsys.readouterr().err


@pytest.mark.parametrize("num_labels", [1, 3])
def test_a_run_stores_a_temperature_that_scoring_applies_on_request(lm, tokens_file, tmp_path, num_labels):
    settings = {"model_path": lm, "data_path": tokens_file, "output_dir": tmp_path, "num_labels": num_labels}
    launch.command("train", **settings, num_steps=20, total_batch_size=16, max_lr=1e-2, eval_size=8)
    temperature = json.loads((tmp_path / "model_20/validation.json").read_text())["val/temperature"]
    assert temperature > 1.1  # The labels are random, so the model is too sure.

    pair = [[6, 7]], [[8, 9, 7]]
    plain, calibrated = (
        Scorer.from_pretrained(tmp_path, calibrated=on).details(*pair, token_values=True)[0] for on in (False, True)
    )
    odds = np.array(plain.token_values) / (1 - np.array(plain.token_values))
    assert calibrated.token_values == pytest.approx(1 / (1 + odds ** (-1 / temperature)))
    assert calibrated.probabilities[1] == pytest.approx(calibrated.value)
    shares = [score.probabilities[0] / (1 - score.value) for score in (plain, calibrated)]
    assert shares[0] == pytest.approx(shares[1])

    data = makers.write_jsonl(tmp_path / "d.jsonl", [{"roll_in_ids": pair[0], "roll_outs_ids": pair[1]}])
    launch.command("score", model_path=tmp_path, data_path=data, output_path=tmp_path / "o.jsonl", calibrated=True)
    assert makers.read_jsonl(tmp_path / "o.jsonl")[0]["value"] == pytest.approx([calibrated.value])


def test_a_model_without_a_temperature_is_not_passed_off_as_calibrated(value_model):
    with pytest.raises(ValueError, match="no temperature"):
        Scorer.from_pretrained(value_model, calibrated=True)
