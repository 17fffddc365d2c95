import json

import datasets
import pyarrow.parquet as pq
import pytest
import transformers
import trl

from tests import launch, makers
from tests.makers import read_jsonl, write_jsonl

GROUPED = [
    {
        "prompt": "6 x 7?",
        "id": 1,
        "completions": ["41", "42", "It is 42."],
        "labels": [0, 1, 1],
        "value": [0.7, 0.4, 0.5],
    },
    {"prompt": "1 + 1?", "id": 2, "completions": ["3", "2", "11"], "labels": [0, 1, 0], "value": [0.1, 0.3, 0.2]},
]
FLAT = [
    {"prompt": row["prompt"], "id": row["id"], "completion": row["completions"][i]}
    | {"label": row["labels"][i], "value": row["value"][i]}
    for i in (2, 1, 0)
    for row in GROUPED
]
CALL = {"type": "function", "function": {"name": "sh", "arguments": {"cmd": "ls"}}}
TOOLS = [{"type": "function", "function": {"name": "sh", "parameters": {}}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def trial(opening, last):
    turns = [
        say("user", opening),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "a.txt"),
        say("assistant", last),
    ]
    return {"task_id": 7, "messages": [say("system", "Help."), *turns], "tools": TOOLS}


@pytest.fixture
def select(tmp_path):
    def run(rows, name="out.jsonl", **flags):
        data = write_jsonl(tmp_path / "in.jsonl", rows)
        launch.command("select", data_path=data, output_path=tmp_path / name, **flags)
        return read_jsonl(tmp_path / name) if name == "out.jsonl" else pq.read_table(tmp_path / name).to_pylist()

    return run


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize(
    "rows", [GROUPED, FLAT, [{k if k == "id" else k.upper(): x for k, x in row.items()} for row in FLAT]]
)
def test_each_problems_pick_is_written_in_order_with_its_columns(select, capsys, rows, name):
    assert select(rows, name) == [
        {"prompt": "6 x 7?", "completion": "41", "value": 0.7, "label": 0, "id": 1},
        {"prompt": "1 + 1?", "completion": "2", "value": 0.3, "label": 1, "id": 2},
    ]
    assert "right 50.0% of the time, and random picks from their problems 50.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "picks"),
    [
        ({"by": "vote"}, ["It is 42.", "2"]),
        ({"top": 2}, ["41", "It is 42.", "2", "11"]),
        ({"top": 9, "min_value": 0.4}, ["41", "It is 42.", "42"]),
        ({"by": "vote", "top": 2, "min_value": 0.25}, ["It is 42.", "42", "2"]),
    ],
)
def test_flags_choose_the_picks(select, flags, picks):
    assert [row["completion"] for row in select(FLAT, **flags)] == picks


def test_a_pair_is_the_pick_and_the_lowest_and_needs_a_difference(select):
    no_pair = [(["a"], [0.5]), (["a", "b"], [0.5, 0.5]), (["a", "a"], [0.6, 0.5])]
    more = [{"prompt": f"q{i}", "completions": texts, "value": values} for i, (texts, values) in enumerate(no_pair)]
    assert select(GROUPED + more, pairs=True) == [
        {"prompt": "6 x 7?", "chosen": "41", "rejected": "42", "value": [0.7, 0.4], "id": 1},
        {"prompt": "1 + 1?", "chosen": "2", "rejected": "3", "value": [0.3, 0.1], "id": 2},
    ]


@pytest.mark.parametrize("by", ["value", "vote"])
@pytest.mark.parametrize("cut", [{"finish_reason": ["length", "length", "stop", "stop"]}, {"labels": [2, 2, 0, 1]}])
def test_a_cut_off_roll_out_is_never_preferred_and_one_with_no_value_never_picked(select, by, cut):
    row = {"prompt": "q", "completions": ["1", "1.0", "2", "3"], "value": [0.9, 0.8, 0.1, None], **cut}
    picks = select([row], by=by, top=2)
    assert [(pick["completion"], pick["finished"]) for pick in picks] == [("2", True), ("1", False)]
    assert [(pair["chosen"], pair["rejected"]) for pair in select([row], by=by, pairs=True)] == [("2", "1.0")]


def test_trials_that_open_differently_share_what_they_can(select):
    rows = [trial("Hi", "No.") | {"value": 0.2}, trial("Hello", "Done.") | {"value": 0.8}]
    (pick,), (pair,) = select(rows), select(rows, pairs=True)
    assert (pick["prompt"], pick["completion"]) == (rows[1]["messages"][:2], rows[1]["messages"][2:])
    assert [pair["prompt"] + pair[side] for side in ("rejected", "chosen")] == [row["messages"] for row in rows]
    assert json.loads(pick["tools"]) == TOOLS and pair["prompt"] == [say("system", "Help.")]


def test_text_becomes_messages_on_request_or_beside_other_messages(select, capsys):
    expected = {"prompt": [say("user", "6 x 7?")], "completion": [say("assistant", "41")]}
    assert select(GROUPED, as_messages=True)[0].items() >= expected.items()
    assert select([*GROUPED, trial("Hi", "No.") | {"value": 0.2}])[0].items() >= expected.items()
    assert "no chat template" not in capsys.readouterr().out
    assert select(GROUPED)[0]["completion"] == "41" and "no chat template" in capsys.readouterr().out
    begun = {"prompt": [say("user", "q"), say("assistant", "So ")], "completion": "4", "value": 0.5}
    assert select([begun])[0]["completion"] == [say("assistant", "So 4")]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"prompt": "q", "completion": "a"}], {}, "row 1: there is no column 'value'"),
        (GROUPED, {"min_value": 0.9}, "no pick is left"),
        ([{"prompt": [7], "completion": [8], "value": 0.5}], {"by": "vote"}, "--tokenizer-path"),
        ([{"prompt": "q", "completion": "a", "value": -3}], {"by": "vote"}, "from 0 to 1"),
    ],
)
def test_what_cannot_be_selected_from_is_refused(select, tmp_path, capsys, rows, flags, message):
    with pytest.raises(SystemExit, match="2"):
        select(rows, **flags)
    assert message in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()


LAYOUTS = {
    "text": [{name: cell for name, cell in row.items() if name != "value"} for row in GROUPED],
    "steps": [{"prompt": "q", "completion": ["a", last], "labels": [1, 0]} for last in "bc"],
    "preferences": [{"prompt": [say("user", "q")], "chosen": [say("assistant", "a")], "rejected": "b"}],
    "traces": [trial("Hi", "No."), trial("Hello", "Done.")],
    "ids": [{"roll_in_ids": [[0, 40, 41], [0, 40, 41]], "roll_outs_ids": [[50, 5], [51, 5]], "labels": [1, 0]}],
    "collected": [{"prompt": "q", "answer": "1"}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trls_trainers_take_a_step_on_what_is_selected_from_each_layout(lm, value_model, tmp_path, layout):
    data, scored, flags = write_jsonl(tmp_path / "in.jsonl", LAYOUTS[layout]), tmp_path / "scored.jsonl", {}
    if layout == "collected":
        sampling = {"num_roll_ins": 1, "max_new_tokens": 6, "system_prompt": "Be brief."}
        launch.command(
            "collect", policy=lm, data_path=data, output_path=(data := tmp_path / "made.parquet"), **sampling
        )
    flags["steps"] = layout == "steps"
    scoring = {"model_path": value_model, "chat_template": "chatml" if layout == "traces" else None}
    launch.command("score", data_path=data, output_path=scored, token_values=True, **scoring, **flags)
    for pairs, trainer, settings in ((False, trl.SFTTrainer, trl.SFTConfig), (True, trl.DPOTrainer, trl.DPOConfig)):
        out, tokenizer = tmp_path / f"{pairs}.jsonl", lm if pairs and layout == "ids" else None
        launch.command("select", data_path=scored, output_path=out, pairs=pairs, tokenizer_path=tokenizer, **flags)
        if layout == "collected":
            assert read_jsonl(out)[0]["prompt"] == [say("system", "Be brief."), say("user", "q")]
        model = transformers.AutoModelForCausalLM.from_pretrained(lm)
        before = model.lm_head.weight.detach().clone()
        args = settings(tmp_path / "trl", max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
        rows = datasets.load_dataset("json", data_files=str(out), split="train")
        loss = trainer(model, args=args, train_dataset=rows, processing_class=makers.tokenizer()).train().training_loss
        assert 0 < loss < 10 and not model.lm_head.weight.equal(before)
