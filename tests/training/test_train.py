"""Whole runs of the command."""

import re

import datasets
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tests import launch, makers
from tests.launch import column, weights
from verifier.train import main
from verifier.training.config import TrainConfig
from verifier.training.step.memory import Memory
from verifier.training.step.recompute import RecomputePlan
from verifier.training.step.schedule import learning_rate


def test_torchrun_trains_on_text_evaluates_and_saves(settings, tmp_path):
    rows = [{"prompt": f"q{i}", "completions": ["so yes", "so no", "so um"], "labels": [1, 0, 2]} for i in range(30)]
    changes = {"data_path": makers.write_jsonl(tmp_path / "d.jsonl", rows), "num_steps": 25, "max_lr": 1e-2}
    process = launch.torchrun(
        "train", *launch.on_loopback(2), **settings | changes | {"eval_every": 20, "save_every": 20}
    )
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0, output

    run = settings["output_dir"]
    assert sorted(p.name for p in run.glob("[!.]*")) == ["config.json", "metrics.jsonl", "model_20", "model_25"]
    assert column(run, "step") == list(range(26))
    assert column(run, "train/loss")[-1] < 0.7 * column(run, "train/loss")[0]
    assert column(run, "val/auroc_within")[1:] == [1.0, 1.0]
    assert column(run, "val/n_rollouts") == [21, 21, 21]
    assert output.count("step 25/25") == output.count("step 1/25") == 1
    assert output.count("ETA") < 10
    assert all(word in output for word in ("loss", "lr", "norm", "ETA", "tok/s", "tree saved", "AUROC"))
    assert "\x1b" not in output


def test_the_curve_is_a_plain_adamw_loops(train, value_model, tmp_path):
    rows = makers.token_rows(5, 3)
    batch, path = makers.triples(rows), makers.write_jsonl(tmp_path / "d.jsonl", rows)
    options = {"p_dropout": 0, "eval_every": 0, "disable_lr_schedule": True, "grad_norm_clip": 0.5}
    run = train(model_path=value_model, data_path=path, total_batch_size=len(batch), **options)

    plain, losses, norms = makers.PaperModel.from_pretrained(value_model), [], []
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-6)
    for _ in range(6):
        optimizer.zero_grad()
        (loss := makers.padded_loss(plain, batch)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item())
        optimizer.step()
    assert max(norms) > 0.5
    assert column(run, "train/loss") == pytest.approx(losses, rel=1e-5)
    assert column(run, "train/norm") == pytest.approx(norms, rel=1e-4)
    assert makers.relative_error(weights(run / "model_6"), plain.state_dict()) < 1e-5


@pytest.mark.parametrize(
    "changes",
    [{"ranks": 2, "micro_batch_size": 1}, {"ranks": 3, "micro_batch_tokens": 40}, {"activation_gib": 0}],
)
def test_ranks_and_memory_settings_change_no_figure_even_with_dropout(train, tmp_path, changes):
    runs = train(), train(output_dir=tmp_path / "other", **changes)
    for expected, actual in zip(*(makers.read_jsonl(run / "metrics.jsonl") for run in runs), strict=True):
        for name in ("train/loss", "train/norm", "val/loss", "val/n_rollouts", "val/brier"):
            assert actual.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-4)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_validation_figures_are_those_of_each_roll_out_scored_alone(train, tmp_path, ranks):
    rows = makers.token_rows(9, 7)
    path = makers.write_jsonl(tmp_path / "validation.jsonl", rows)
    run = train(ranks, validation_data_path=path, eval_size=100, num_steps=1, eval_buckets=(0, 3))
    plain = makers.PaperModel.from_pretrained(run / "model_1")
    values = [makers.plain_values(plain, a, b) for a, b, _ in makers.triples(rows)]
    correct = np.array([label == 1 for *_, label in makers.triples(rows)])
    last, problems = np.array([v[-1] for v in values]), np.array([a[0] for a, *_ in makers.triples(rows)])
    mixed = [problems == p for p in set(problems) if len(set(correct[problems == p])) == 2]

    def token_auroc(span):
        parts = [v[span] for v in values]
        return roc_auc_score(np.repeat(correct, [len(part) for part in parts]), np.concatenate(parts))

    expected = {
        "val/n_rollouts": len(values),
        "val/loss": makers.padded_loss(plain, makers.triples(rows)).item(),
        "val/auroc": token_auroc(slice(None)),
        "val/pos/0_3/auroc": token_auroc(slice(3)),
        "val/auroc_last": roc_auc_score(correct, last),
        "val/auroc_within": np.mean([roc_auc_score(correct[own], last[own]) for own in mixed]),
    }
    assert {name: column(run, name)[-1] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_validation_split_is_used_and_nothing_is_held_out(train, tmp_path, capsys):
    splits = {"train": makers.token_rows(1, 9), "validation": makers.token_rows(2, 3)}
    datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()}).save_to_disk(tmp_path / "d")
    run = train(data_path=tmp_path / "d", num_steps=1)
    assert column(run, "val/n_rollouts") == [len(makers.triples(splits["validation"]))] * 2
    assert "of 9 problems" in capsys.readouterr().out


@pytest.mark.parametrize(("changes", "problems"), [({}, 13), ({"eval_size": 500}, 10), ({"eval_every": -1}, 20)])
def test_problems_are_held_out_only_for_evaluation(train, capsys, changes, problems):
    train(num_steps=1, **changes)
    assert f"of {problems} problems" in capsys.readouterr().out.split("Training data")[1].splitlines()[0]


def test_norm_weights_move_at_a_small_rate_in_mixed_precision(train):
    saved = weights(train(precision="bf16", max_lr=1e-5, num_steps=30, eval_every=0, save_every=30) / "model_30")
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    assert (saved["model.norm.weight"] != 1).float().mean() > 0.9


def test_attention_dropout_applies(train, tmp_path):
    plain, dropped = train(num_steps=1), train(num_steps=1, attention_dropout=0.5, output_dir=tmp_path / "other")
    assert column(plain, "train/loss") != column(dropped, "train/loss")


@pytest.mark.slow
def test_compiling_keeps_the_curve_and_does_not_recur_for_new_lengths(train, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr(Memory, "plan", lambda _, load: RecomputePlan(load.tokens % 2, load.tokens % 3))
    options = {
        "compile": True,
        "eval_every": 0,
        "output_dir": tmp_path / "compiled",
        "disable_lr_schedule": True,
    }
    train(**options, num_steps=2)
    graphs = counters["stats"]["unique_graphs"]
    compiled = train(**options, num_steps=10)
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert len(set(column(compiled, "train/perf/tokens"))) > 5
    plain = train(eval_every=0, num_steps=10, disable_lr_schedule=True)
    assert column(compiled, "train/loss") == pytest.approx(column(plain, "train/loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("compiled", "plan"),
    [
        pytest.param(False, RecomputePlan(0, 1), marks=pytest.mark.gpu),
        pytest.param(True, RecomputePlan(0, 1), marks=pytest.mark.gpu(only="real")),
        pytest.param(False, RecomputePlan(0, 0, True, True), marks=pytest.mark.gpu),
    ],
)
def test_a_gpu_run_follows_the_fp32_curve(train, tmp_path, monkeypatch, compiled, plan):
    exact = train(precision="fp32")
    monkeypatch.setattr(Memory, "plan", lambda *_: plan)
    fast = train(output_dir=tmp_path / "fast", compile=compiled)
    assert column(fast, "train/loss") == pytest.approx(column(exact, "train/loss"), rel=0.02)


@pytest.mark.parametrize(("steps", "peak_at"), [(1, 1), (60, 3), (100, 5)])
def test_the_rate_reaches_its_peak_and_decays_to_its_floor(steps, peak_at):
    rates = [learning_rate(step, TrainConfig.of(num_steps=steps, max_lr=1.0).optimizer) for step in range(1, steps + 1)]
    assert rates[:peak_at] == pytest.approx([(i + 1) / peak_at for i in range(peak_at)])
    assert rates[peak_at - 1 :] == sorted(rates[peak_at - 1 :], reverse=True)
    assert rates[-1] == pytest.approx(0.1 if steps > 1 else 1.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "missing.jsonl"}, "no file or folder missing.jsonl"),
        ({"model_path": "no/model"}, "no/model is not a folder"),
        ({"label_key": "reward"}, "'labels': name one with --label-key"),
        ({"data_num_response": 56}, "row 1: the problem has"),
        ({"total_batch_size": 0}, "--total-batch-size must be at least 1"),
        ({"freeze_layers": 3}, "the backbone has 2"),
        ({"keep_layers": 3}, "--keep-layers is 3, and the backbone has 2"),
        ({"keep_layers": 1, "freeze_layers": 2}, "the backbone has 1"),
        ({"max_lr": "nan"}, "--max-lr"),
        ({"num_epochs": 2}, "give one"),
        ({"best_by": "luck"}, "--best-by is one of loss"),
        ({"objective": "os:getcwd"}, "is not a verifier.objectives.Objective"),
        ({"objective": "nowhere:Loss"}, "does not load"),
        ({"train_bt_model": True, "total_batch_size": 3}, "even"),
    ],
)
def test_a_mistake_exits_with_status_2_and_one_message(refused, changes, message):
    assert message in refused(**changes)


def test_a_head_with_other_labels_is_not_silently_replaced(refused, value_model):
    assert "head with 3 labels" in refused(model_path=value_model, num_labels=1)


@pytest.mark.parametrize(("labels", "warned"), [([0, 2], True), ([1, 1], True), ([1, 2], False), ([0, 0.5], False)])
def test_data_with_one_outcome_gets_a_warning(train, tmp_path, capsys, labels, warned):
    data = makers.write_jsonl(tmp_path / "d.jsonl", [{"prompt": "q", "completions": ["a", "b"], "labels": labels}])
    train(data_path=data, num_labels=1, num_steps=1, eval_every=0)
    assert ("all or none are correct" in capsys.readouterr().out) == warned


def test_validation_problems_that_are_trained_on_are_counted_and_a_repeated_flag_is_said(settings, tmp_path, capsys):
    for name, prompts in {"a": ["p", "q"], "b": ["r"], "held": ["p\n", "r", "s"]}.items():
        makers.write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": x, "completion": name, "label": 1} for x in prompts])
    flags = launch.flags(**settings | {"num_steps": 1}, validation_data_path=tmp_path / "held.jsonl")
    main([*flags, "--data-path", f"{tmp_path}/a.jsonl,{tmp_path}/b.jsonl"])
    said = capsys.readouterr().out
    assert "2 of 3 validation problems" in said and "--data-path is given more than once" in said


@pytest.mark.parametrize(
    ("trained", "validated", "overlap"),
    [
        ([(0, "p"), (1, "q")], [(0, "r"), (1, "s")], 0),  # Both files count from 0.
        ([(0, "p"), (1, "q")], [(0, "r"), (2, "p")], 1),
        ([(0, "Hi"), (0, "Hello"), (1, "q")], [(0, "Hey"), (1, "s")], 1),  # Only its id tells that task.
    ],
)
def test_an_equal_id_is_an_overlap_only_where_prompts_cannot_tell(train, tmp_path, capsys, trained, validated, overlap):
    def write(name, tasks):
        rows = [{"task_id": task, "prompt": prompt, "completion": name, "label": 1} for task, prompt in tasks]
        return makers.write_jsonl(tmp_path / f"{name}.jsonl", rows)

    paths = {"data_path": write("a", trained), "validation_data_path": write("b", validated)}
    train(**paths, problem_key="task_id", dry_run=True)
    assert re.findall(r"(\d) of 2 validation problems", capsys.readouterr().out) == ["1"] * overlap


@pytest.mark.parametrize("layers", [1, 2])
def test_a_trained_head_that_is_moved_to_another_layer_is_warned_of(train, value_model, capsys, layers):
    train(model_path=value_model, keep_layers=layers, num_steps=1)
    assert ("was trained on layer 2" in capsys.readouterr().out) == (layers == 1)
