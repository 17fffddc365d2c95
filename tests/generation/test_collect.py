import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import transformers

from tests import launch, makers
from tests.makers import read_jsonl
from verifier.generation import collect_job
from verifier.generation.collect_job import cut_points
from verifier.generation.policies import server as server_policy
from verifier.grading import grader_pool
from verifier.runtime.workers import Workers


@pytest.fixture
def settings(sorter, tmp_path, forked_graders):
    return sorter | {"output_path": tmp_path / "out.jsonl", "num_roll_ins": 2, "num_roll_outs": 3, "concurrency": 4}


def collect(**settings):
    launch.command("collect", **settings)
    return read_jsonl(settings["output_path"])


def test_a_cuts_chance_grows_as_the_square_root_of_its_position():
    rng = np.random.default_rng(0)
    cuts = np.array([cut_points(1000, 1, rng)[0] for _ in range(4000)])
    assert [(cuts <= x).mean() for x in (250, 500, 750)] == pytest.approx([0.25**1.5, 0.5**1.5, 0.75**1.5], abs=0.02)
    assert (cut_points(5, 4, rng), cut_points(2, 2, rng), cut_points(1, 2, rng)) == ([1, 2, 3, 4], [1, 1], [0, 0])


def test_rows_hold_nested_roll_ins_with_true_labels(settings):
    rows = collect(**settings)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(settings["policy"])
    assert [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows] == read_jsonl(settings["data_path"])
    for row in rows:
        assert len(row["labels"]) == 6
        for shorter, longer in ((0, 1), (1, 2), (3, 4), (4, 5)):
            assert row["roll_in_ids"][longer][: len(row["roll_in_ids"][shorter])] == row["roll_in_ids"][shorter]
        for roll_in, roll_out, label in makers.triples([row]):
            text = tokenizer.decode(roll_in + roll_out)
            assert len(roll_in) > 8 and text.startswith(f"<|user|>{row['prompt']}<|assistant|>")
            assert label == (text.endswith(f"|>{row['answer']}<|end|>") if text.endswith("<|end|>") else 2)
        assert [text == row["answer"] for text in row["completions"]] == [label == 1 for label in row["labels"]]
    assert {0, 1} <= {label for row in rows for label in row["labels"]}
    assert collect(**settings, seed=1) != rows


def test_the_problems_are_not_written_over(settings, tmp_path, capsys):
    data = makers.write_jsonl(tmp_path / "out.jsonl", rows := read_jsonl(settings["data_path"]))
    with pytest.raises(SystemExit, match="2"):
        collect(**settings | {"data_path": data}, max_problems=2)
    assert "would replace the input" in capsys.readouterr().err and read_jsonl(data) == rows


def test_a_finished_output_is_set_aside_unless_the_result_is_the_same(settings, tmp_path, capsys):
    finished = collect(**settings, max_problems=3)
    assert collect(**settings, max_problems=1) == collect(**settings, max_problems=1) == finished[:1]
    (old,) = set(tmp_path.iterdir()) - {settings["output_path"]}
    assert read_jsonl(old) == finished and capsys.readouterr().out.count("set aside") == 1


def test_a_roll_out_that_reaches_the_limit_is_unfinished(settings):
    triples = makers.triples(collect(**settings | {"max_length": 11, "num_roll_ins": 0}))
    assert {(len(roll_in), len(roll_out), label) for roll_in, roll_out, label in triples} == {(8, 3, 2)}


def test_by_default_a_roll_out_ends_with_the_policys_context(settings, tmp_path):
    policy = makers.save_lm(tmp_path / "short", "gpt2", max_position_embeddings=20)
    changes = {"policy": policy, "max_length": None, "max_problems": 1, "num_roll_ins": 0}
    assert max(len(a) + len(b) for a, b, _ in makers.triples(collect(**settings | changes))) == 20


def test_a_limit_on_new_tokens_counts_the_roll_ins_part_of_the_reply_which_is_readable(settings):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(settings["policy"])
    for row in collect(**settings, max_new_tokens=4, max_problems=2):
        replies = [(roll_in + roll_out)[8:] for roll_in, roll_out, _ in makers.triples([row])]
        assert set(map(len, replies)) == {4} and set(row["labels"]) == {2}
        assert row["completions"] == list(map(tokenizer.decode, replies))


def test_problems_with_no_correct_roll_out_can_be_dropped(settings):
    settings |= {"num_roll_ins": 0, "num_roll_outs": 1}
    rows = collect(**settings)
    assert rows != collect(**settings, drop_all_failed=True) == [row for row in rows if 1 in row["labels"]]


def test_roll_in_policies_take_turns_and_must_share_the_tokenizer(settings, tmp_path, lm, capsys):
    ones = transformers.AutoModelForCausalLM.from_pretrained(settings["policy"])
    ones.lm_head.weight.data.zero_()  # Greedy decoding then always gives token 0.
    ones.save_pretrained(tmp_path / "zeros")
    rows = collect(**settings | {"temperature": 0}, roll_in_policies=(settings["policy"], tmp_path / "zeros"))
    assert all([set(ids[8:]) == {0} for ids in row["roll_in_ids"]] == [False] * 3 + [True] * 3 for row in rows)
    with pytest.raises(SystemExit, match="2"):
        collect(**settings, roll_in_policies=(lm,))
    assert "another tokenizer" in capsys.readouterr().err


def test_a_grader_that_hangs_or_raises_gives_no_label(settings, tmp_path, capsys):
    rows = [{"question": "123456", "answer": answer} for answer in ("123456", "7", "8")]
    changes = {"data_path": makers.write_jsonl(tmp_path / "p.jsonl", rows), "num_roll_ins": 0, "temperature": 0}
    out = collect(**settings | changes | {"grader": "tests.generation.graders:moody", "grader_timeout": 0.5})
    assert [row["answer"] for row in out] == ["123456"]
    assert "failed on 6 roll-outs, which are left out" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        collect(**settings | {"grader": "tests.generation.graders:silent"})
    assert "label None" in capsys.readouterr().err


def test_after_a_stop_two_ranks_finish_the_same_set_and_repeat_nothing(settings, tmp_path, monkeypatch):
    expected = collect(**settings | {"output_path": tmp_path / "unbroken.jsonl"})
    solve, solved = collect_job.Collector.solve, []

    def failing(self, problems):
        if len(solved) == 4:
            raise KeyboardInterrupt
        solved.extend(problem.number for problem in problems)
        return solve(self, problems)

    monkeypatch.setattr(collect_job.Collector, "solve", failing)
    for _ in range(2):
        with pytest.raises(SystemExit):
            collect(**settings)
        last, solved[:] = list(solved), []
    assert last == [4, 5, 6, 7]
    assert collect(**settings, max_problems=2) == expected[:2]  # An early look throws nothing away.
    journal = next(tmp_path.glob("out.jsonl.partial/*/*.journal"))
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill in mid-write leaves it
    launch.Forked(2, collect_as_a_rank, **settings).succeed()
    assert read_jsonl(settings["output_path"]) == expected


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_train_carries_the_datas_format_and_refuses_another_tokenizer(settings, tmp_path, lm, capsys, name):
    launch.command("collect", **settings | {"output_path": tmp_path / name, "max_length": 40, "system_prompt": "12"})
    flags = {"data_path": tmp_path / name, "num_steps": 1, "output_dir": tmp_path / "run"}
    with pytest.raises(SystemExit, match="2"):
        launch.command("train", model_path=lm, **flags)
    assert "not the one that the data was collected with" in capsys.readouterr().err
    launch.command("train", model_path=settings["policy"], **flags)
    assert json.loads((tmp_path / "run/model_1/prompt_format.json").read_text())["system_prompt"] == "12"


@pytest.mark.slow
def test_a_real_server_that_is_killed_gives_a_clear_error_and_a_second_run_finishes(lm, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(server_policy, "FIRST_WAIT", 0.01)
    port, rows = launch.free_port(), [{"prompt": f"q{i}", "answer": "1"} for i in range(30)]
    settings = {"policy": f"http://127.0.0.1:{port}#{lm}", "data_path": makers.write_jsonl(tmp_path / "p.jsonl", rows)}
    settings |= {
        "output_path": tmp_path / "out.jsonl",
        "num_roll_ins": 1,
        "num_roll_outs": 2,
        "max_length": 24,
        "concurrency": 1,
    }

    def is_up():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    def serve(work):
        words = [
            Path(sys.executable).with_name("transformers"),
            "serve",
            lm,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                launch.wait_until(is_up)
                return work(server)
            finally:
                server.kill()

    def killed(server):
        with ThreadPoolExecutor(1) as thread, pytest.raises(SystemExit, match="1"):
            thread.submit(
                lambda: (launch.wait_until(lambda: any(tmp_path.glob("*.partial/*/*.journal"))), server.kill())
            )
            collect(**settings)

    serve(killed)
    assert "run the same command again" in capsys.readouterr().err and not settings["output_path"].exists()
    unforked = settings | {"output_path": tmp_path / "plain.jsonl", "num_roll_ins": 0, "max_problems": 3}
    out, plain = serve(lambda _: (collect(**settings), collect(**unforked)))
    assert all(first != second for first, second in (row["roll_outs_ids"] for row in plain))  # It samples.
    assert [(row["prompt"], len(row["labels"])) for row in out] == [(row["prompt"], 2) for row in rows]
    assert all(len(a) + len(b) <= 24 and (label == 2) != (b[-1] == makers.END) for a, b, label in makers.triples(out))
    said = capsys.readouterr().out
    assert "Continuing from" in said and "sample" not in said and "defaults apply" not in said


def test_work_that_another_version_of_the_grader_labelled_is_not_mixed_in(settings, tmp_path):
    source = tmp_path / "my_grader.py"
    settings |= {"grader": f"{source}:grade", "num_roll_ins": 0, "temperature": 0}
    source.write_text("def grade(completion, answer):\n    return 1\n")
    launch.Forked(1, stop_before_writing, **settings).wait()
    assert any(tmp_path.glob("out.jsonl.partial/*/*.journal"))
    source.write_text("def grade(completion, answer):\n    return False\n")
    assert 1 not in {label for row in collect(**settings) for label in row["labels"]}


def collect_as_a_rank(**settings):
    multiprocessing.current_process().daemon = False  # so that it may start the grader's workers
    grader_pool.Workers = lambda timeout, warm_up, _: Workers(timeout, warm_up, fork=True)  # as `forked_graders`
    launch.command("collect", **settings)


def stop_before_writing(**settings):
    collect_job.Collector.write = lambda *_: sys.exit(1)
    collect_as_a_rank(**settings)
