"""Folders and files as agent harnesses leave them."""

import json
import random
from pathlib import Path

import pytest

from tests import agent, launch, makers
from tests.chats import as_atif, random_chat
from verifier import Scorer
from verifier.data.columns import Columns
from verifier.data.io.sources import open_splits
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.labelling import read_labelled
from verifier.data.rows.layouts import read_groups
from verifier.runtime.errors import UserError

WRITTEN = Path(__file__).with_name("written")  # by Inspect 0.3.299 with a mock model, and by Harbor 0.25's classes
STRICT = (  # As Qwen3.5's, it takes a system message only at the start.
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% for m in messages %}"
    "{{ raise_exception('late') if m.role == 'system' and not loop.first }}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

CHATS = [random_chat(random.Random(seed), replies=2) for seed in range(6)]
TASKS = ["fix-test-runner", "dev-server", "sort"]


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


@pytest.fixture
def job(tmp_path):
    """Harbor's: each trial has its settings, its logs and its result beside its trajectory."""
    for name in ("config.json", "result.json"):
        save(tmp_path / "job" / name, {"n_total_trials": 7})
    for number, chat in enumerate([*CHATS, None]):
        trial = tmp_path / "job" / f"{TASKS[number % 3]}__{number}"
        verdict = None if number == 5 else {"rewards": {"reward": float(number < 3)}}
        save(trial / "result.json", {"task_name": TASKS[number % 3], "verifier_result": verdict})
        for name in ("config.json", "verifier/ctrf.json", "agent/episode-0/debug.json"):
            save(trial / name, {"steps": 3})
        if chat:
            save(trial / "agent/trajectory.json", as_atif(chat))
    return tmp_path / "job"


def test_a_harbor_job_trains_and_scores_with_no_flags_for_columns(job, tmp_path, capsys):
    model = agent.save_model(tmp_path / "model")
    launch.command("train", model_path=model, data_path=job, output_dir=tmp_path / "run", num_steps=1, eval_every=0)
    said = capsys.readouterr().out
    assert "5 roll-outs of 3 problems, 60% correct" in said
    assert "1 trials have no ATIF trajectory" in said and "1 roll-outs have no reward" in said

    launch.command("score", model_path=model, data_path=job, output_path=tmp_path / "scored.jsonl", turns=True)
    rows = makers.read_jsonl(tmp_path / "scored.jsonl")
    order = [1, 4, 0, 3, 2, 5]
    assert [(row["task_name"], row["label"]) for row in rows] == [
        (TASKS[i % 3], None if i == 5 else i < 3) for i in order
    ]
    starts = [[message["role"] for message in CHATS[i]].index("assistant") for i in order]
    prompts, completions = zip(
        *((CHATS[i][:start], CHATS[i][start:]) for i, start in zip(order, starts, strict=True)), strict=True
    )
    expected = Scorer.from_pretrained(model).turn_values(prompts, completions)
    assert [row["turn_values"] for row in rows] == [pytest.approx(values, abs=1e-5) for values in expected]


def test_a_trial_that_is_judged_again_is_read_again(job):
    before = open_splits(str(job))["train"].stamp
    save(job / "sort__5/result.json", {"task_name": "sort", "verifier_result": {"rewards": {"reward": 1}}})
    assert open_splits(str(job))["train"].stamp != before


def test_a_trajectory_that_goes_on_in_another_file_keeps_its_ending(tmp_path):
    save(tmp_path / "a.json", as_atif(CHATS[0]) | {"continued_trajectory_ref": "b.json"})
    save(tmp_path / "b.json", as_atif(CHATS[1]))
    ((_, row),) = open_splits(str(tmp_path / "a.json"))["train"].rows(Columns())
    assert row["messages"]["steps"] == as_atif(CHATS[0])["steps"] + as_atif(CHATS[1])["steps"]


def test_a_tasks_name_does_not_make_its_trials_another_split(tmp_path):
    for name in ("fix-test-runner/a.json", "dev-server/a.jsonl", "sort/x7dev2.json", "test/b.json"):
        save(tmp_path / name, {"trajectory": as_atif(CHATS[0]), "reward": 1})
    assert {name: len(split.files) for name, split in open_splits(str(tmp_path)).items()} == {"train": 3, "test": 1}


def test_tau2s_one_object_is_a_row_for_each_simulation(tmp_path, capsys):
    hello = {"role": "assistant", "content": "Hi!", "turn_idx": 0, "cost": 0.0, "usage": None, "tool_calls": None}
    hello |= {"generation_time_seconds": 0.4, "is_final_chunk": True, "contains_speech": True, "is_audio": False}
    trials = [
        {
            "task_id": str(i // 2),
            "reward_info": {"reward": i % 2},
            "messages": [hello, *chat[chat[0]["role"] == "system" :]],
        }
        for i, chat in enumerate(CHATS)
    ]
    save(tmp_path / "results.json", {"info": {}, "tasks": [], "simulations": trials})
    model = agent.save_model(tmp_path / "model")
    launch.command(
        "train",
        model_path=model,
        data_path=tmp_path / "results.json",
        output_dir=tmp_path / "run",
        num_steps=1,
        eval_every=0,
    )
    assert "6 roll-outs of 3 problems, 50% correct" in capsys.readouterr().out


def test_a_template_of_ones_own_is_recorded(job, tmp_path, capsys):
    lm = makers.save_lm(tmp_path / "lm")
    makers.tokenizer(special=["<|im_start|>", "<a>", "<b>", "<c>", "<d>", "<|im_end|>"]).save_pretrained(lm)
    flags = {"model_path": lm, "data_path": job, "output_dir": tmp_path / "run", "num_steps": 1, "eval_every": 0}
    with pytest.raises(SystemExit):
        launch.command("train", **flags)
    assert "--chat-template" in capsys.readouterr().err
    launch.command("train", **flags, chat_template="chatml")
    scorer, reply = Scorer.from_pretrained(tmp_path / "run"), {"role": "assistant", "tool_calls": [agent.CALL]}
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    call = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call><|im_end|>'
    ids = [[scorer.tokenizer().encode(text).ids] for text in (prompt, call)]
    assert scorer.token_values(["q"], [[reply]])[0] == pytest.approx(scorer.token_values(*ids)[0], abs=1e-6)


def test_a_trial_with_no_reply_is_named_and_passed_over(job, capsys):
    save(job / "sort__5/agent/trajectory.json", as_atif([{"role": "user", "content": "Sort."}]))
    assert len(list(open_splits(str(job))["train"].rows(Columns()))) == 5
    assert "sort__5/agent/trajectory.json: the trial ended before" in capsys.readouterr().out


def test_tau2s_domains_keep_their_tasks_apart(tmp_path):
    for domain in ("airline", "retail"):
        info = {"environment_info": {"domain_name": domain, "policy": f"Run the {domain}."}}
        save(
            tmp_path / f"{domain}.json",
            {"info": info, "simulations": [{"task_id": "0", "messages": [*agent.ASK, *agent.REPLY]}]},
        )
    first, second = read_groups(open_splits(str(tmp_path))["train"], Columns())
    assert first.problem != second.problem and first.transcripts[0].prompt[0]["content"] == "Run the airline."


def read(path):
    """Each trial as the model reads it, with the policy's tokens in brackets."""
    prompt_format, found = PromptFormat(makers.tokenizer(STRICT), {}), []
    for group in read_labelled(open_splits(str(path))["train"], Columns()):
        (item,) = group.transcripts
        pieces = prompt_format.render(item.prompt, item.completion, item.finished, item.tools)
        found.append(("".join(f"[{x.content}]" if x.written else x.content for x in pieces), item.label, group.problem))
    return found


def test_harbors_subagents_steps_and_summaries_as_its_own_classes_write_them():
    delegate, steps, resumed, summary = read(WRITTEN / "harbor")
    assert delegate[:2] == (
        "<user>Count the files.<end><assistant>[I will ask.Task<end>]<tool>3<end><assistant>[Three.<end>]",
        1,
    )
    assert steps == resumed
    assert steps[0] == "<user>Write it.<end><assistant>[Written.<end>]<user>Check it.<end><assistant>[Checked.<end>]"
    assert summary[0].endswith("[Reading.<end>]<user>Summarised.<end><user>Go on.<end><assistant>[Sorted.<end>]")


@pytest.mark.parametrize("name", ["inspect.eval", "inspect.json.gz"])
def test_a_log_that_inspect_wrote(name):
    right, wrong = read(WRITTEN / name)
    start = "(add)<system>Use the tool.<end><user>What is 2+3?<end><assistant>[tool call for tool addadd<end>]<tool>"
    assert right[0].startswith(f"{start}5<end><assistant>[<think>\nThe tool said so.\n</think>\n\nIt is 5. Surely.")
    assert wrong[0] == f"{start}Error: No negatives.<end><assistant>[It is]"
    assert (right[1], wrong[1], right[2]) == (1, 0, wrong[2])


def test_a_chat_with_no_task_is_refused_with_a_cure_that_works(tmp_path):
    save(tmp_path / "a.json", as_atif(agent.REPLY) | {"task": "Roll."})
    source = open_splits(str(tmp_path / "a.json"))["train"]
    with pytest.raises(UserError, match=r"--prompt-key .* --completion-key"):
        next(read_groups(source, Columns()))
    (group,) = read_groups(source, Columns(prompt_key="task", completion_key="messages"))
    assert group.transcripts[0][:2] == ("Roll.", agent.REPLY)
