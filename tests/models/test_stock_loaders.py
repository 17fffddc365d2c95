"""A stock loader that is given a checkpoint returns the right value, or raises."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests import launch, makers
from tests.models import families
from verifier import Scorer, Trainer


@pytest.mark.parametrize("head", ["mlp", "linear"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "phi", "qwen3_5_text"])
def test_a_stock_classifier_never_draws_a_random_head(tmp_path, family, head):
    families.save(tmp_path / "lm", family, families.ON_THE_TREE[family])
    Trainer.from_pretrained(tmp_path / "lm", head=head, max_length=64).save(saved := tmp_path / "saved")
    (value,), loaded = Scorer.from_pretrained(saved).score([[6, 7]], [[8, 9]]), []
    for kind in (AutoModelForTokenClassification, AutoModelForSequenceClassification):
        try:
            stock = kind.from_pretrained(saved, num_labels=1)  # as TRL loads a reward model
        except (RuntimeError, ValueError):
            continue
        loaded.append(kind)
        output = stock(torch.tensor([[6, 7, 8, 9]])).logits.flatten()[-1]
        assert output.clamp(0, 1).item() == pytest.approx(value, abs=1e-5)
    assert loaded[:1] == [AutoModelForTokenClassification] * (head == "linear")


def test_an_export_is_refused_by_a_stock_class_too(value_model, tmp_path):
    launch.command("export", model_path=value_model, output_dir=tmp_path / "out", to="transformers")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForTokenClassification.from_pretrained(tmp_path / "out", trust_remote_code=False)


def test_a_reward_model_export_is_refused_by_stock_classes_and_still_scores(lm, tmp_path):
    (trainer := Trainer.from_pretrained(lm, num_labels=1)).save(tmp_path / "saved")
    launch.command("export", model_path=tmp_path / "saved", output_dir=tmp_path / "out", to="reward-model")
    for kind in (AutoModelForTokenClassification, AutoModelForSequenceClassification):
        with pytest.raises(ValueError, match="no class for this reward model"):
            kind.from_pretrained(tmp_path / "out")
    expected = trainer.scorer().score([[6]], [[7, 8]])
    assert Scorer.from_pretrained(tmp_path / "out").score([[6]], [[7, 8]]) == pytest.approx(expected, abs=1e-6)


def test_the_papers_class_loads_a_checkpoint(lm, tmp_path):
    Trainer.from_pretrained(lm).save(tmp_path)
    expected = makers.plain_values(makers.PaperModel.from_pretrained(tmp_path), [6, 7], [8, 9])
    assert Scorer.from_pretrained(tmp_path).token_values([[6, 7]], [[8, 9]])[0] == pytest.approx(expected, abs=1e-5)
