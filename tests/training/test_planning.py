"""--dry-run, --num-epochs and --config."""

import json
import re
import shutil

import pytest
from bench.simulation import write_job

import verifier.train
from tests import launch, makers
from tests.launch import column
from verifier.models.value_model import ValueModel
from verifier.training.planning import cost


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
    flags = {
        "data_path": makers.write_jsonl(tmp_path / "d.jsonl", rows),
        "eval_every": 0,
        "max_length": 20,
    }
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


def test_on_a_cpu_a_saves_copy_counts_in_full_only_beside_a_step(train, tmp_path, capsys):
    model, rows = tmp_path / "large", [{"prompt": "p", "completions": ["a" * 500, "b" * 500], "labels": [1, 0]}]
    makers.config(hidden_size=512, intermediate_size=4096, num_hidden_layers=8).save_pretrained(model)
    makers.tokenizer().save_pretrained(model)
    flags = {"data_path": makers.write_jsonl(tmp_path / "d.jsonl", rows), "eval_every": 0, "num_steps": 2}
    added = []
    for save_every in (0, 2, 1):  # never, after the last step, and between the two equal steps
        train(model_path=model, dry_run=True, save_every=save_every, **flags)
        added.append(number(said := capsys.readouterr().out, "what a save's copy adds to the peak"))
    assert 0 == added[0] <= added[1] < added[2] == pytest.approx(number(said, "a checkpoint, GiB"), abs=0.011)


def advice(message):
    """Each way out that a refusal names, as the number of GPUs and the flags."""
    found = re.findall(r"It fits on (\w+) (?:such )?GPUs.*? with: (.*)", message)
    return [(gpus, flags.split()) for gpus, flags in found]


@pytest.mark.parametrize(
    ("length", "layout", "advised"),
    [
        (131072, {"gpus": 8}, [["--sharding", "--context-parallel"]]),
        (131072, {"gpus": 1}, [["--sharding", "--context-parallel"], ["--lora-rank", "--max-length"]]),
        (16384, {"gpus": 4, "sharding": "fsdp", "gradient_checkpointing": False}, [["--gradient-checkpointing"]]),
        pytest.param(
            256,
            {"group": 450, "lora_rank": 8, "dry_run_gpu_gib": 36.4},
            [["--micro-batch-tokens"]],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_job_that_does_not_fit_is_refused_with_flags_that_make_it_fit(tmp_path, capsys, length, layout, advised):
    words = launch.flags(**write_job(tmp_path, "Qwen3-8B", length, **layout))
    with pytest.raises(SystemExit, match="2"):
        verifier.train.main(words)
    ways = advice(capsys.readouterr().err)
    assert [[word for word in flags if word.startswith("--")] for _, flags in ways] == advised
    for gpus, flags in ways:
        verifier.train.main([*words, *flags, *["--dry-run-ranks", gpus] * gpus.isdigit()])
        assert "the job fits" in capsys.readouterr().out


def test_many_short_roll_outs_of_a_long_prompt_fit_with_no_flag(tmp_path, capsys):
    launch.command("train", **write_job(tmp_path, "Qwen3-8B", 8192, group=160, lora_rank=8, dry_run_gpu_gib=64))
    assert "the job fits" in capsys.readouterr().out


def test_a_long_job_does_not_fit_without_a_flash_kernel_however_it_is_split(tmp_path, capsys):
    layout = {"gpus": 8, "sharding": "fsdp", "context_parallel": 8, "precision": "fp32"}
    with pytest.raises(SystemExit, match="2"):
        launch.command("train", **write_job(tmp_path, "Qwen2.5-1.5B", 131072, **layout))
    said = capsys.readouterr().err
    assert "does not fit" in said and [flags[-2] for _, flags in advice(said)] == ["--max-length"]


@pytest.mark.parametrize(("length", "rounds"), [(60_000, False), (110_000, True)])
def test_a_dry_run_says_if_layer_inputs_will_be_rounded(tmp_path, capsys, length, rounds):
    launch.command("train", **write_job(tmp_path, "Qwen3-8B", length, gpus=8, sharding="fsdp"))
    assert ("inputs in bf16" in capsys.readouterr().out) == rounds


def test_under_fsdp_the_hours_count_the_wait_in_each_pass(train, tmp_path, capsys, monkeypatch):
    """One rank has a pass of 100 tokens, and the other has two of 50."""
    monkeypatch.setattr(ValueModel, "training_flops", lambda _, depths: 3600e12 * len(depths))
    rows = [{"roll_in_ids": [[i]], "roll_outs_ids": [[7] * n], "labels": [1]} for i, n in enumerate([99, 49, 49])]
    step = {"num_steps": 1, "total_batch_size": 3, "small_group_size": 1, "micro_batch_tokens": 60, "max_length": 100}
    plan = {"dry_run": True, "dry_run_ranks": 2, "dry_run_gpu_gib": 80, "dry_run_gpu_tflops": 1, "eval_every": 0}
    for sharding, hours, waiting in (("ddp", 100, 0), ("fsdp", 150, 33)):
        train(data_path=makers.write_jsonl(tmp_path / "d.jsonl", rows), sharding=sharding, **step, **plan)
        said = capsys.readouterr().out
        assert (number(said, "hours"), number(said, "seconds a step")) == (hours, 3600 * hours)
        assert number(said, "spent waiting for the busiest GPU") == waiting and ("wait less" in said) == bool(waiting)


@pytest.mark.parametrize("dry_run", [False, True])
def test_data_that_teaches_little_gets_a_warning(train, tmp_path, capsys, dry_run):
    def said(labels, steps):
        rows = [{"prompt": f"q{i}", "completions": ["a", "b"], "labels": own} for i, own in enumerate(labels)]
        data = makers.write_jsonl(tmp_path / f"{steps}.jsonl", rows)
        settings = {"num_steps": steps, "total_batch_size": 256, "eval_every": 0, "dry_run": dry_run}
        train(data_path=data, output_dir=tmp_path / str(steps), **settings)
        return capsys.readouterr().out

    bad, good = said([[1, 1], [0, 2]], 2), said([[1, 1], [0, 1]], 1)
    for warning in ("no training problem has both outcomes", "memorise the data"):
        assert warning in bad and warning not in good


def test_a_dry_run_shows_the_ends_of_a_trace_of_many_turns(tmp_path, capsys):
    launch.command("train", **write_job(tmp_path, "Qwen2.5-1.5B", 500, turns=100))
    assert "]⟧\n[... 188 more stretches ...]\n[" in capsys.readouterr().out


def test_the_longest_roll_out_that_fits_does_and_a_longer_one_does_not(tmp_path, capsys):
    launch.command("train", **write_job(tmp_path, "Qwen2.5-1.5B", 40_000), dry_run_gpu_tflops=1)
    said = capsys.readouterr().out
    assert "past the 32,768 positions" in said and "1 roll-outs are longer" in said
    weights, pairs = 1.31e9, 40_000**2 / 2  # of the layers; and of a query and a key
    assert number(said, "hours") == pytest.approx(
        6 * (weights * 40_000 + 28 * 2 * 1536 * pairs) / 1e12 / 3600, abs=0.01
    )

    longest = int(number(said, "longest roll-out that fits"))
    launch.command("train", **write_job(tmp_path, "Qwen2.5-1.5B", longest))
    with pytest.raises(SystemExit):
        launch.command("train", **write_job(tmp_path, "Qwen2.5-1.5B", longest + 100))


@pytest.mark.parametrize("changes", [{"lm_loss_weight": 0.1}, {"lora_rank": 64}])
def test_a_dry_run_gives_a_checkpoints_size(train, tmp_path, capsys, monkeypatch, changes):
    monkeypatch.setattr(cost, "_gib", str)
    train(dry_run=True, num_steps=1, **changes)
    on_disk = sum(x.stat().st_size for x in train(num_steps=1, **changes).glob("model_1/**/*.safetensors"))
    assert number(capsys.readouterr().out, "a checkpoint, GiB") == pytest.approx(
        on_disk, rel=0.05
    )  # The files have headers.


def test_a_dry_run_gives_the_size_of_all_that_is_kept(train, capsys, monkeypatch):
    monkeypatch.setattr(cost, "_gib", str)
    settings = {"num_steps": 5, "save_every": 2, "max_keep_ckpts": 0}
    train(dry_run=True, **settings)
    on_disk = sum(x.stat().st_size for x in train(**settings).glob("model_*/**/*.safetensors"))
    planned = number(capsys.readouterr().out, "the checkpoints that are kept, at most, GiB")
    assert planned == pytest.approx(on_disk, rel=0.05)


def test_training_warns_of_roll_outs_past_the_backbones_positions(train, tmp_path, capsys):
    train(model_path=makers.save_lm(tmp_path / "short", max_position_embeddings=11), num_steps=1)
    assert "past the 11 positions" in capsys.readouterr().out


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
