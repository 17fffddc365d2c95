"""Models that leave and enter, against stock transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests import launch, makers
from tests.launch import column, weights
from tests.models import families
from tests.training.conftest import refused, settings, train  # noqa: F401
from verifier import Scorer, Trainer

ROLL_OUTS = makers.triples(makers.token_rows(3, 3))
BATCH = tuple(zip(*ROLL_OUTS, strict=True))
WITHOUT_US = """
import json, sys, torch
sys.modules["verifier"] = None
from transformers import AutoModelForTokenClassification
for folder in sys.argv[1:]:
    model = AutoModelForTokenClassification.from_pretrained(folder, trust_remote_code=True)
    print(json.dumps([str(model.dtype), model(torch.arange(6, 36)[None]).logits[0].float().softmax(1)[1:, 1].tolist()]))
"""


def saved(folder, kind, **changes):
    torch.manual_seed(0)
    (stock := kind.from_config(makers.config(**changes)).eval()).save_pretrained(folder)
    makers.tokenizer().save_pretrained(folder)
    return stock


def stock_logits(stock, ids):
    return stock(torch.tensor([ids])).logits[0].detach()


def as_values(logits):
    return (logits[..., 0].sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)[..., 1]).tolist()


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_next", "qwen3_5_text"])
def test_a_linear_head_is_a_stock_token_classifier_regressed_on_the_outcome(tmp_path, family):
    families.save(tmp_path / "lm", family, families.ON_THE_TREE[family])
    trainer = Trainer.from_pretrained(tmp_path / "lm", head="linear", max_lr=1e-2, p_dropout=0, max_length=500)
    for _ in range(3):
        trainer.step(*BATCH)
    trainer.save(tmp_path / "critic")
    stock, report = AutoModelForTokenClassification.from_pretrained(tmp_path / "critic", output_loading_info=True)
    report["unexpected_keys"] -= {"score.weight"}  # the guard against GPT-2's sequence classifier
    assert not any(report.values()) and stock.num_labels == 1
    outputs = [stock_logits(stock, [*a, *b])[len(a) :, 0] for a, b, _ in ROLL_OUTS]
    loss = np.mean([((x - float(y == 1)) ** 2).mean() for x, y in zip(outputs, BATCH[2], strict=True)])
    assert trainer.evaluate(*BATCH)["val/loss"] == pytest.approx(loss, rel=1e-5) == trainer.step(*BATCH)["train/loss"]
    found = np.concatenate(Scorer.from_pretrained(tmp_path / "critic").token_values(*BATCH[:2]))
    assert found == pytest.approx(torch.cat(outputs).clamp(0, 1).numpy(), abs=1e-5)


@pytest.mark.parametrize("family", ["qwen2", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_a_critic_resumes_and_keeps_its_head(train, refused, tmp_path, family):  # noqa: F811
    families.save(tmp_path / "lm", family, families.ON_THE_TREE[family])
    flags = {"head": "linear", "disable_lr_schedule": True, "model_path": tmp_path / "lm"}
    train(num_steps=2, **flags)
    assert "--head was linear" in refused(model_path=tmp_path / "lm", head="mlp")
    run = train(2, sharding="fsdp", **flags)
    unbroken = train(output_dir=tmp_path / "unbroken", **flags)
    assert column(run, "train/loss") == pytest.approx(column(unbroken, "train/loss"), rel=1e-4)
    again = train(model_path=run / "model_6", output_dir=tmp_path / "again", max_lr=0)
    assert makers.relative_error(weights(again / "model_6"), weights(run / "model_6")) == 0


@pytest.mark.parametrize("labels", [1, 2])
@pytest.mark.parametrize("pad", [None, makers.END])
def test_a_stock_sequence_classifier_scores_as_it_does_in_transformers(tmp_path, labels, pad):
    stock = saved(tmp_path, AutoModelForSequenceClassification, num_labels=labels, pad_token_id=pad)
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    sequences = [makers.tokenizer().apply_chat_template(chat, return_dict=False), [6, 7, 8], [6, 7, 9, makers.END]]
    found = Scorer.from_pretrained(tmp_path).score(["q", [6], [6]], ["a", [7, 8], [7, 9, makers.END]])
    assert found == pytest.approx([as_values(stock_logits(stock, ids)) for ids in sequences], abs=1e-5)


@pytest.mark.parametrize(("family", "labels"), [("qwen2", 1), ("llama", 2), ("gpt2", 2)])
def test_a_stock_token_classifier_scores_as_it_does_in_transformers(tmp_path, family, labels):
    stock = saved(tmp_path, AutoModelForTokenClassification, family=family, num_labels=labels)
    expected = [as_values(stock_logits(stock, [*a, *b]))[len(a) :] for a, b, _ in ROLL_OUTS]
    found = Scorer.from_pretrained(tmp_path).token_values(*BATCH[:2])
    assert np.concatenate(found) == pytest.approx(np.concatenate(expected), abs=1e-5)


def qwens_layout(folder, architecture, labels):
    """The folder names code that would fail if it were run."""
    plain = makers.PaperModel.random(labels)
    plain.score = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, labels))
    plain.save_pretrained(folder)
    (tokenizer := makers.tokenizer()).add_tokens(["<extra_0>"])
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": [architecture], "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit(9)")
    return lambda text: as_values(
        makers.plain_logits(plain, tokenizer.encode(f"<s><user>q<end>\n<assistant>{text}"))[-1].detach()
    )


def test_qwens_reward_model_is_read_after_the_chat_and_its_process_model_at_step_tokens(tmp_path):
    value = qwens_layout(tmp_path / "rm", "Qwen2ForRewardModel", 1)
    assert Scorer.from_pretrained(tmp_path / "rm").score(["q"], ["a"]) == pytest.approx([value("a<end>\n")], abs=1e-5)
    value = qwens_layout(tmp_path / "prm", "Qwen2ForProcessRewardModel", 2)
    scorer, expected = (
        Scorer.from_pretrained(tmp_path / "prm"),
        [value("a\n\nb<extra_0>"), value("a\n\nb<extra_0>c<extra_0>")],
    )
    assert scorer.step_values(["q"], [["a\n\nb", "c"]])[0] == pytest.approx(expected, abs=1e-5)
    assert scorer.score(["q"] * 2, ["a\n\nb", "a\n\nb<extra_0>c<extra_0>"]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="read at <extra_0>"):
        scorer.score([[6]], [[7]])


def test_a_classifier_of_many_labels_is_refused_and_train_says_that_it_replaces_it(train, tmp_path, capsys):  # noqa: F811
    saved(tmp_path / "rm", AutoModelForSequenceClassification, num_labels=5)
    with pytest.raises(ValueError, match="5 labels"):
        Scorer.from_pretrained(tmp_path / "rm")
    assert weights(train(model_path=tmp_path / "rm", num_steps=1) / "model_1")["score.2.weight"].shape == (3, 32)
    assert "is replaced by a new, random mlp head" in capsys.readouterr().out


def test_an_export_gives_our_values_in_a_process_that_cannot_import_us(tmp_path):
    folders, expected = [], []
    for family, precision in [
        ("qwen2", "fp32"),
        ("qwen3_5_text", "fp32"),
        ("gpt2", "fp32"),
        ("qwen3_moe", "fp32"),
        ("qwen2", "bf16"),
    ]:
        families.save(tmp_path / "lm" / family, family, families.ON_THE_TREE[family])
        (trainer := Trainer.from_pretrained(tmp_path / "lm" / family, max_lr=1e-2, max_length=500)).step(*BATCH)
        trainer.save(tmp_path / "ours" / family)
        folders.append(tmp_path / f"{family}_{precision}")
        launch.command(
            "export",
            model_path=tmp_path / "ours" / family,
            output_dir=folders[-1],
            to="transformers",
            precision=precision,
        )
        values = trainer.scorer().token_values([[6]], [list(range(7, 36))])[0]
        expected.append(
            ["torch.float32", pytest.approx(values, abs=1e-5)]
            if precision == "fp32"
            else ["torch.bfloat16", pytest.approx(values, abs=0.02)]
        )
    lines = subprocess.check_output([sys.executable, "-c", WITHOUT_US, *folders], text=True, cwd=tmp_path).splitlines()
    assert list(map(json.loads, lines)) == expected
    assert "trust_remote_code=True" in (folders[0] / "README.md").read_text()


@pytest.mark.parametrize("labels", [1, 3])
def test_a_reward_model_export_is_exact_or_says_what_its_number_means(train, tmp_path, capsys, labels):  # noqa: F811
    run = train(num_labels=labels, max_lr=1e-2)
    launch.command("export", model_path=run, output_dir=tmp_path / "out", to="reward-model")
    config, stored = (
        transformers.AutoConfig.from_pretrained(tmp_path / "out"),
        load_file(tmp_path / "out/model.safetensors"),
    )
    assert (config.architectures, config.num_labels) == (["Qwen2ForRewardModel"], 1)
    plain = makers.PaperModel(config).eval()
    plain.score = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    plain.load_state_dict(stored)
    ((wrong, right, *_),) = Scorer.from_pretrained(run).probabilities([[6]], [[7, 8]])
    assert makers.plain_values(plain, [6], [7, 8])[-1] == pytest.approx(right / (wrong + right), abs=1e-5)
    for said in (capsys.readouterr().out, (tmp_path / "out/README.md").read_text()):
        assert ("given that the roll-out finishes" in said) == (labels == 3)
    assert not list((tmp_path / "out").glob("optimizer"))


def test_an_export_that_has_no_layout_or_would_overwrite_is_refused(tmp_path, value_model, capsys):
    Trainer.from_pretrained(makers.save_lm(tmp_path / "lm", "llama")).save(tmp_path / "llama")
    for model, output, message in [
        (tmp_path / "llama", tmp_path / "out", "head on llama"),
        (value_model, tmp_path / "llama", "did not write"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            launch.command("export", model_path=model, output_dir=output, to="reward-model")
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_value_model_takes_its_output_layer_back_from_the_language_model(train, lm, value_model):  # noqa: F811
    flags = {"model_path": value_model, "lm_loss_weight": 0.1, "lm_head_path": lm}
    assert torch.equal(
        weights(train(num_steps=2, max_lr=0, **flags) / "model_2")["lm_head.weight"], weights(lm)["lm_head.weight"]
    )
    trained = weights(train(num_steps=4, **flags) / "model_4")["lm_head.weight"]
    assert torch.equal(weights(train(max_lr=0, **flags) / "model_6")["lm_head.weight"], trained)
    assert not torch.equal(trained, weights(lm)["lm_head.weight"])
