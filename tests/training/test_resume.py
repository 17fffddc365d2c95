"""Runs that are killed, stopped, moved and damaged."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch

import verifier.runtime.ranks
from tests import launch, makers
from tests.launch import Forked, column, wait_until, weights
from verifier import Scorer
from verifier.models.io.folders import checkpoints, find_model, hold_checkpoint
from verifier.training.run import checkpoints as checkpoint_files
from verifier.training.run import saver, shards
from verifier.training.trainer import Trainer

DROPOUT = {"p_dropout": 0.1, "attention_dropout": 0.1, "micro_batch_tokens": 40}


def assert_same_run(run, unbroken):
    last = checkpoints(unbroken)[-1].name
    actual, expected = weights(run / last), weights(unbroken / last)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    for name in ("step", "train/loss", "train/lr", "val/loss"):
        assert column(run, name) == column(unbroken, name)


def steps_logged(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def saved_steps(run):
    return [int(path.name.split("_")[1]) for path in checkpoints(run)]


def train_until(stop, **settings):
    """Asks itself to stop during step `stop`."""
    update = Trainer.update

    def signalling(self, *args):
        if self.steps_taken + 1 == stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(self, *args)

    Trainer.update = signalling
    launch.command("train", **settings)


@pytest.fixture
def stopped(settings):
    def run(step, ranks=1, **changes):
        job = Forked(ranks, train_until, step, **settings | changes)
        assert job.wait() == [143] * ranks, job.output
        return settings["output_dir"]

    return run


def kill_at_random_moments(start, run, kills, steps_apart):
    """Every other kill falls inside a save."""
    rng = random.Random(0)
    for kill in range(kills):
        target = steps_logged(run) + rng.randint(1, steps_apart)
        stop = start()
        wait_until(lambda: steps_logged(run) >= target)  # noqa: B023
        if kill % 2:
            wait_until((run / ".saving").exists)
        time.sleep(rng.uniform(0, 0.03 if kill % 2 else 0.1))
        stop()


def test_a_run_killed_at_random_moments_ends_bit_identical(train, settings, tmp_path):
    changes = DROPOUT | {"num_steps": 30, "eval_every": 4}
    kill_at_random_moments(
        lambda: Forked(2, launch.command, "train", **settings | changes).kill, tmp_path / "run", 4, 4
    )
    assert steps_logged(tmp_path / "run") < 30
    assert_same_run(train(2, **changes), train(2, **changes, output_dir=tmp_path / "unbroken"))


@pytest.mark.slow
def test_torchrun_killed_twenty_times_ends_bit_identical(train, settings, tmp_path):
    changes = DROPOUT | {"num_steps": 160, "eval_every": 4}

    def start():
        process = launch.torchrun("train", *launch.on_loopback(2), **settings | changes)
        return lambda: (subprocess.run(["pkill", "-9", "-P", str(process.pid)]), process.kill(), process.communicate())

    kill_at_random_moments(start, tmp_path / "run", 20, 6)
    assert steps_logged(tmp_path / "run") < 160
    assert_same_run(train(2, **changes), train(2, **changes, output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (3, {}),
        (2, {"sharding": "fsdp"}),
        (1, {"train_bt_model": True}),
        (2, {"freeze_layers": 1, "lm_loss_weight": 0.1, "sharding": "fsdp"}),
        (1, {"num_labels": 1, "lora_rank": 2}),
        (1, {"keep_layers": 1}),
        (2, {"use_dora": True, "lora_rank": 2, "sharding": "fsdp"}),
    ],
)
def test_a_stopped_run_resumes_bit_identical(train, stopped, tmp_path, ranks, changes):
    assert saved_steps(stopped(3, ranks, **DROPOUT | changes)) == [2, 3]
    assert_same_run(train(ranks, **DROPOUT | changes), train(ranks, **DROPOUT | changes, output_dir=tmp_path / "whole"))


def test_ranks_and_sharding_may_change_on_the_way(train, stopped, tmp_path):
    changes = {"num_steps": 12, "max_lr": 1e-2, "num_labels": 1}
    stopped(2, 2, **changes)
    stopped(4, 1, **changes, micro_batch_tokens=30)
    stopped(6, 3, **changes)
    stopped(8, 3, **changes, sharding="fsdp", micro_batch_size=1)
    stopped(10, 2, **changes, sharding="fsdp")
    run, unbroken = train(**changes), train(**changes, output_dir=tmp_path / "unbroken")
    for name in ("train/loss", "train/norm", "val/loss"):
        assert column(run, name) == pytest.approx(column(unbroken, name), rel=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(settings, number):
    run = settings["output_dir"]
    job = Forked(2, launch.command, "train", **settings | {"num_steps": 10_000, "save_every": 5000, "eval_every": 0})
    wait_until(lambda: steps_logged(run) >= 2)
    os.kill(job.processes[1].pid, number)
    assert job.wait() == [128 + number] * 2
    assert saved_steps(run) == column(run, "step")[-1:]


@pytest.mark.slow
def test_workers_save_and_exit_when_torchrun_dies_of_a_signal(settings):
    run, endless = settings["output_dir"], {"num_steps": 10_000, "save_every": 5000, "eval_every": 0}
    process = launch.torchrun("train", *launch.on_loopback(2), **settings | endless)
    wait_until(lambda: steps_logged(run) >= 2)
    process.send_signal(signal.SIGUSR1)
    assert "Stopped by" in process.communicate(timeout=60)[0]
    assert saved_steps(run) == column(run, "step")[-1:]


def train_in_a_folder_of_its_own(**settings):
    verifier.runtime.ranks.SHARED_FOLDER_WAIT = 0
    launch.command("train", **settings | {"output_dir": settings["output_dir"] / os.environ["RANK"]})


def test_a_run_folder_that_the_ranks_do_not_share_is_refused(settings):
    job = Forked(2, train_in_a_folder_of_its_own, **settings)
    job.processes[0].join(60)
    job.kill()
    assert job.processes[0].exitcode == 2 and "all nodes must share" in job.output


def test_a_dead_rank_leaves_no_other_hanging_and_its_lock_dies_with_it(train, refused, settings):
    job = Forked(2, launch.command, "train", **settings | {"num_steps": 10_000})
    wait_until(lambda: steps_logged(settings["output_dir"]) >= 3)
    assert "in use by another run" in refused()
    job.processes[0].kill()
    assert job.wait(timeout=60) == [-9, 1]
    last = saved_steps(settings["output_dir"])[-1] + 1
    assert column(train(num_steps=last), "step")[-1] == last


@pytest.mark.slow
def test_two_torchrun_agents_train_as_one_run_and_restart_a_killed_worker(train, settings, tmp_path):
    changes = {"sharding": "fsdp", "num_steps": 12}
    options = "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"
    endpoint = f"--rdzv-endpoint=127.0.0.1:{launch.free_port()}"
    agents = [launch.torchrun("train", *options, endpoint, **settings | changes) for _ in range(2)]
    try:
        wait_until(lambda: steps_logged(tmp_path / "run") >= 3)
        subprocess.run(["pkill", "-9", "-P", str(agents[1].pid)], check=True)
        outputs = "".join(agent.communicate(timeout=180)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.kill()
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert "Resuming from" in outputs and "on 2 x cpu" in outputs
    unbroken = train(**changes, output_dir=tmp_path / "unbroken")
    assert column(tmp_path / "run", "train/loss") == pytest.approx(column(unbroken, "train/loss"), rel=1e-4)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_byte(folder / "model.safetensors"),
        lambda folder: flip_a_byte(next((folder / "optimizer").iterdir())),
        lambda folder: (folder / "run_state.json").write_text("{"),
        lambda folder: (folder / "manifest.json").write_text(""),
        lambda folder: shutil.rmtree(folder / "optimizer"),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(train, tmp_path, capsys, damage):
    unbroken = shutil.copytree(train(), tmp_path / "unbroken")
    damage(tmp_path / "run" / "model_6")
    assert_same_run(train(), unbroken)
    said = capsys.readouterr().out
    assert "model_6 is damaged" in said and f"Resuming from {tmp_path}/run/model_4" in said


def test_a_run_with_no_whole_checkpoint_is_not_silently_started_again(train, refused):
    flip_a_byte(train(num_steps=2) / "model_2" / "model.safetensors")
    assert "can be resumed" in refused()


def train_with_file_limit(limit, **settings):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    launch.command("train", **settings)


@pytest.mark.parametrize(("ranks", "limit"), [(2, 50_000), (1, 150_000)], ids=["in the weights", "in the moments"])
def test_a_failed_write_names_its_cause_and_loses_nothing(train, stopped, settings, tmp_path, ranks, limit):
    run = stopped(2, ranks)
    job = Forked(ranks, train_with_file_limit, limit, **settings)
    assert job.processes[0].join(120) or job.processes[0].exitcode == 1
    job.kill()
    assert "could not save" in job.output and "File too large" in job.output and "Traceback" not in job.output
    assert saved_steps(run) == [2] and not (run / ".saving").exists()
    assert_same_run(train(ranks), train(ranks, output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize("kilobytes", [400, 470, 600])
def test_a_full_disk_is_named_and_the_checkpoint_before_resumes(train, refused, tmp_path, kilobytes):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        assert "No space left on device" in refused(status=1, output_dir=disk / "run")
        shutil.copytree(disk / "run", tmp_path / "run")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert saved_steps(tmp_path / "run") == [2]
    assert_same_run(train(), train(output_dir=tmp_path / "unbroken"))


def test_an_evaluation_that_dies_comes_after_the_save_and_is_made_up_for(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        validate = Trainer.validate
        patch.setattr(Trainer, "validate", lambda self, data: 1 / 0 if self.steps_taken else validate(self, data))
        train()
    assert saved_steps(tmp_path / "run") == [2]
    assert_same_run(train(), train(output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize("save_every", [2, 0])
def test_a_finished_run_says_so_and_changes_nothing(train, capsys, save_every):
    before = (train(save_every=save_every) / "metrics.jsonl").read_text()
    capsys.readouterr()
    assert (train(save_every=save_every) / "metrics.jsonl").read_text() == before
    assert "already finished" in capsys.readouterr().out


def test_other_data_labels_or_model_are_refused_by_name(train, refused, tokens_file, tmp_path):
    data = shutil.copy(tokens_file, tmp_path / "moved.jsonl")
    before = (train(num_steps=2, data_path=data) / "config.json").read_text()
    assert "--num-labels was 3 and is now 1" in refused(num_labels=1)
    assert "--seed was 1337" in refused(seed=1)
    assert "--eval-size was 7" in refused(eval_size=3)
    assert "held out" in refused(eval_every=0)
    assert "the model differs (--model-path" in refused(model_path=makers.save_lm(tmp_path / "lm", seed=1))
    rows = makers.read_jsonl(data)
    makers.write_jsonl(data, [row | {"labels": row["labels"][::-1]} for row in rows])
    assert "training data differs (its tokens or labels have changed)" in refused(data_path=data)
    assert (tmp_path / "run" / "config.json").read_text() == before
    assert saved_steps(train(data_path=tokens_file)) == [2, 4, 6]  # The same data in another place is fine.


def test_another_rate_is_applied_and_logged(train, capsys):
    train(num_steps=2, disable_lr_schedule=True)
    run = train(num_steps=4, disable_lr_schedule=True, max_lr=0)
    assert "--max-lr was 0.001 and is now 0" in capsys.readouterr().out
    assert column(run, "train/lr") == [1e-3, 1e-3, 0, 0]
    assert makers.relative_error(weights(run / "model_4"), weights(run / "model_2")) == 0


def test_a_run_outlives_its_base_model(train, lm, tmp_path):
    base = shutil.copytree(lm, tmp_path / "base")
    train(model_path=base, num_steps=2)
    shutil.rmtree(base)
    assert saved_steps(train(model_path=base)) == [2, 4, 6]


def test_a_models_folder_is_not_taken_as_the_run_folder(refused, lm):
    assert "holds config.json, which this `verifier train` did not write" in refused(output_dir=lm)


def spoil_steps(monkeypatch, bad_steps):
    accumulate = Trainer.accumulate

    def spoilt(self, step, batches):
        loss = accumulate(self, step, batches)
        if step in bad_steps:
            self.model.score[0].weight.grad[0, 0] = torch.nan
        return loss

    monkeypatch.setattr(Trainer, "accumulate", spoilt)


def test_a_non_finite_gradient_makes_no_update(train, monkeypatch):
    spoil_steps(monkeypatch, {3, 4})
    run = train()
    assert column(run, "train/skipped") == [1, 1]
    assert makers.relative_error(weights(run / "model_4"), weights(run / "model_2")) == 0
    assert makers.relative_error(weights(run / "model_6"), weights(run / "model_4")) > 0


def test_non_finite_steps_that_persist_stop_the_run(refused, monkeypatch, tmp_path):
    spoil_steps(monkeypatch, range(3, 100))
    assert "5 steps in a row" in refused(status=1, num_steps=100)
    assert all(w.isfinite().all() for folder in checkpoints(tmp_path / "run") for w in weights(folder).values())


def test_non_finite_weights_are_not_saved(refused, tmp_path):
    assert "not saved" in refused(status=1, max_lr=1e39, save_every=1)
    assert saved_steps(tmp_path / "run") == []


def test_pruning_keeps_the_newest_and_the_best(train, monkeypatch):
    monkeypatch.setattr(Trainer, "validate", lambda self, data: {"val/loss": abs(self.steps_taken - 2)})
    run = train(num_steps=8, save_every=1, eval_every=1, max_keep_ckpts=3, best_by="loss")
    assert saved_steps(run) == [2, 6, 7, 8]
    assert sorted(path.parent.name for path in run.glob("*/optimizer")) == ["model_7", "model_8"]
    assert find_model(run) == run / "model_2"


@pytest.mark.parametrize(("best_by", "step"), [("val/auroc_within", 4), ("brier", 1), ("loss", 5), (None, 4)])
def test_best_by_decides_which_checkpoint_is_kept_and_stands_for_the_run(train, monkeypatch, best_by, step):
    def metrics(self, data):
        step = self.steps_taken
        return {"val/loss": abs(step - 5), "val/auroc_within": float(step in (3, 4)), "val/brier": step}

    monkeypatch.setattr(Trainer, "validate", metrics)
    run = train(num_steps=8, save_every=1, eval_every=1, max_keep_ckpts=1, best_by=best_by)
    assert (saved_steps(run), find_model(run).name) == ([step, 8], f"model_{step}")


def test_resuming_unpickles_nothing(train, monkeypatch):
    run = train(num_steps=2)
    assert {path.suffix for path in (run / "model_2").rglob("*.*")} <= {".json", ".safetensors", ".jinja", ".md"}
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, name, None)
    assert saved_steps(train()) == [2, 4, 6]


def test_a_checkpoint_from_a_later_release_is_refused_and_left_alone(train, refused):
    manifest = train(num_steps=4) / "model_4" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "upgrade verifier" in refused()
    assert manifest.exists()


def test_a_finished_run_keeps_its_settings_when_its_steps_are_lowered(train):
    before = (train() / "config.json").read_text()
    assert (train(num_steps=2) / "config.json").read_text() == before


def test_a_model_that_differs_in_one_byte_is_told_apart(train, refused, tmp_path):
    base = makers.save_lm(tmp_path / "wide", vocab_size=40_000)
    train(model_path=base, num_steps=2)
    flip_a_byte(base / "model.safetensors")
    assert "model's content differs" in refused(model_path=base)


def test_a_live_run_that_prunes_every_step_can_be_scored(settings, tokens_file, tmp_path):
    flags = {"num_steps": 10_000, "save_every": 1, "max_keep_ckpts": 1, "eval_every": 0}
    job, run = Forked(1, launch.command, "train", **settings | flags), settings["output_dir"]
    try:
        wait_until(lambda: steps_logged(run) >= 2)
        with hold_checkpoint(run) as held:
            later = steps_logged(run) + 3
            wait_until(lambda: steps_logged(run) >= later)
            assert weights(held)
        wait_until(lambda: not held.exists())
        for number in range(3):
            launch.command("score", model_path=run, data_path=tokens_file, output_path=tmp_path / f"{number}.jsonl")
            assert Scorer.from_pretrained(run).score([[6]], [[7]])
    finally:
        job.kill()


@pytest.mark.parametrize("room", [0, 2**40])
def test_training_goes_on_behind_a_save_if_memory_allows_and_the_save_is_of_its_step(
    train, tmp_path, monkeypatch, room
):
    unbroken, seen = train(output_dir=tmp_path / "unbroken"), []

    def slowly(run, state, *rest):
        if state.step == 2 and room:
            wait_until(lambda: steps_logged(run) == 4, timeout=30)
        save(run, state, *rest)
        seen.append(steps_logged(run))

    save = checkpoint_files.save
    monkeypatch.setattr(checkpoint_files, "save", slowly)
    monkeypatch.setattr(saver, "available_bytes", lambda: room)
    monkeypatch.setattr(shards, "PIECE_BYTES", 20_000)
    run = train()
    assert seen[0] == (4 if room else 2) and len(list(run.glob("model_6/optimizer/*"))) > 3
    assert makers.relative_error(weights(run / "model_2"), weights(unbroken / "model_2")) == 0
    assert (run / "model_2/validation.json").read_text() == (unbroken / "model_2/validation.json").read_text()
    shutil.rmtree(run / "model_6")
    assert_same_run(train(), unbroken)
