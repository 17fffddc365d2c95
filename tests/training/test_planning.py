"""--dry-run, --num-epochs and --config."""

import json
import re
import shutil

import pytest

from tests import launch, makers
from tests.launch import column


def number(said, name):
    return float(re.search(rf"^ +{name}  +([\d,.]+)", said, re.M)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("ranks", "changes"), [(1, {}), (3, {"micro_batch_tokens": 60}), (2, {"train_bt_model": True})]
)
def test_a_dry_run_needs_no_weights_and_counts_a_real_runs_tokens(train, lm, tmp_path, capsys, ranks, changes):
    rows = [
        {"prompt": f"q{i}", "completions": ["so yes" * i, "so no", "um"], "labels": [i % 2, 0, 2]} for i in range(20)
    ]
    changes = changes | {"data_path": makers.write_jsonl(tmp_path / "d.jsonl", rows), "max_length": 100}
    bare = shutil.copytree(lm, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert not train(model_path=bare, dry_run=True, dry_run_ranks=ranks, **changes).exists()
    said = capsys.readouterr().out
    assert number(said, "tokens after sharing") == sum(column(train(ranks, **changes), "train/perf/tokens"))
    assert (number(said, "problems"), number(said, "roll-outs")) == (13, 39)
    assert "grouped text" in said and re.search("<assistant>.*⟦.*<end>⟧", said)


def test_a_dry_run_describes_the_data_and_plans_for_gpus(train, tmp_path, capsys):
    rows = [
        {"prompt": "p", "completions": ["\x1b[2J" * 9, "b"], "labels": [1, 2]},
        {"prompt": "q", "completions": ["c"], "labels": [0]},
    ]
    flags = {"data_path": makers.write_jsonl(tmp_path / "d.jsonl", rows), "eval_every": 0, "max_length": 20}
    model = tmp_path / "large"
    makers.config(hidden_size=4096, intermediate_size=4096, num_hidden_layers=20, head_dim=1024).save_pretrained(model)
    makers.tokenizer().save_pretrained(model)
    train(model_path=model, dry_run=True, dry_run_ranks=4, dry_run_gpu_gib=80, sharding="fsdp", **flags)
    said = capsys.readouterr().out
    names = "problems with both outcomes", "correct", "unfinished", "truncated to 20 tokens", "epochs"
    assert [number(said, name) for name in names] == [1, 1, 1, 1, 20]
    weights = (20 * 6 + 1) * 4096**2
    assert number(said, "weights, gradients and optimiser") == pytest.approx(16 * weights / 4 / 2**30, rel=0.01)
    assert "\x1b" not in said


@pytest.mark.parametrize(("epochs", "steps"), [(2, 12), (0.25, 2)])
def test_epochs_set_the_steps(train, tmp_path, epochs, steps):
    data = makers.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": "q", "completion": str(i), "label": i % 2} for i in range(60)]
    )
    assert column(train(data_path=data, eval_every=0, num_steps=None, num_epochs=epochs), "step")[-1] == steps


def test_a_config_file_yields_to_flags_and_a_runs_own_repeats_it(settings, tmp_path):
    text = "".join(f"{name}: {value}\n" for name, value in settings.items() if name != "max_lr")
    more = "max-lr: 1e-2\ndisable_lr_schedule: true\neval_buckets: [0, 2]\nsystem_prompt: '- be brief'\nseed: 5\n"
    (tmp_path / "run.yaml").write_text(text + more)
    launch.command("train", config=tmp_path / "run.yaml", seed=6, num_epochs=0.5, disable_lr_schedule=False)
    stored = json.loads((tmp_path / "run/config.json").read_text())
    wanted = {
        "max_lr": 0.01,
        "disable_lr_schedule": False,
        "eval_buckets": [0, 2],
        "system_prompt": "- be brief",
        "seed": 6,
    }
    assert wanted.items() <= stored.items() and stored["num_steps"] < 6

    launch.command("train", config=tmp_path / "run/config.json", output_dir=tmp_path / "again")
    assert column(tmp_path / "again", "train/loss") == column(tmp_path / "run", "train/loss")
    launch.command("train", config=tmp_path / "run/config.json", num_steps=7)
    assert column(tmp_path / "run", "step")[-1] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_rate: 1", "'max_rate' is not a flag"),
        ("compile: maybe", "compile must be true or false"),
        ("seed: 1\nseed: 2", "seed is given twice"),
        ("- 1", "must map flags"),
        ("a: !!python/name:os.system", "cannot read"),
    ],
)
def test_a_bad_config_file_is_named(refused, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    said = refused(config=tmp_path / "c.yaml")
    assert message in said and "c.yaml" in said
