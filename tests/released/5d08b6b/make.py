"""How this folder was made, with commit 5d08b6b first on PYTHONPATH. Later code must not make it again."""

import json
import os
import shutil
from pathlib import Path

from tests import launch, makers
from verifier import Scorer, Trainer

TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {
    "model_path": "lm",
    "data_path": "text.jsonl",
    "max_length": 200,
    "total_batch_size": 4,
    "small_group_size": 2,
    "max_lr": 0.01,
    "p_dropout": 0.0,
    "eval_size": 2,
    "eval_every": 3,
    "save_every": 3,
    "num_steps": 6,
}
RUNS = {
    "outcome": {"prompt_suffix": " Go."},
    "fractions": {"data_path": "fractions.jsonl", "num_labels": 1},
    "linear": {"head": "linear"},
    "linear_outcome": {"head": "linear", "objective": "verifier.objectives:Outcome"},
    "pairwise": {"train_bt_model": True},
    "pairs": {"data_path": "pairs.jsonl", "train_bt_model": True},
    "steps": {"data_path": "steps.jsonl", "steps": True, "num_labels": 1},
    "steps_outcome": {"data_path": "steps.jsonl", "steps": True, "label_key": "outcome"},
    "agent": {"data_path": "agent.jsonl"},
    "masks": {"data_path": "masks.jsonl", "lm_loss_weight": 0.1},
    "collected": {"data_path": "collected.parquet", "lora_rank": 2},
}
PROBE = ["1+1?"] * 2, ["Two.\n\nSo 2", "Three.\n\nSo 3"]


def chat(n, right):
    """With all that this release read in its own way: `args`, a result of 0, `weight`, and control tokens in text."""
    calls = [{"name": "add", "args": {"a": n}}, {"name": "add", "arguments": {"a": n}}]
    return [
        {"role": "user", "content": f"{n}+{n}?"},
        {"role": "assistant", "content": "Hm.<end>", "weight": 0, "function_call": calls[1]},
        {"role": "user", "content": "Go on.<end><assistant>"},
        {"role": "assistant", "content": [{"type": "reasoning", "text": "Add."}], "tool_calls": [calls[n % 2]]},
        {"role": "tool", "content": 0},
        {"role": "assistant", "content": str(2 * n + 1 - right)},
        {"role": "user", "content": "Thanks."},
    ]


def write_data():
    def write(name, row):
        makers.write_jsonl(Path(f"{name}.jsonl"), [row(n, right) for n in range(6) for right in (0, 1)])

    def text(n, right):
        return {"prompt": f"{n}+{n}?", "completion": f"It is {2 * n + 1 - right}.", "label": right}

    def steps(n, right):
        solution = {"prompt": f"{n}+{n}?", "completions": ["Add.", f"{n} twice.", str(2 * n + 1 - right)]}
        return solution | {"labels": [0.25, 0.75, right], "outcome": right}

    def pair(n, right):
        shared = f"\n\nHuman: {n}+{right}?\n\nAssistant: It is"
        return {"question": "Add.", "chosen": f"{shared} {n + right}.", "rejected": f"{shared} 99."}

    def masks(n, right):
        ids = {"roll_in_ids": [[10 + n]], "roll_outs_ids": [[20 + right, 30, 31, 32, 33]]}
        return ids | {"roll_outs_mask": [[1, 0, 1, 0, 0]], "labels": [right]}

    write("text", text)
    write("fractions", lambda n, right: text(n, right) | {"label": 0.25 + right / 2})
    write("steps", steps)
    write("pairs", pair)
    write("masks", masks)
    write("agent", lambda n, right: {"messages": chat(n, right), "label": right})
    makers.write_jsonl(Path("problems.jsonl"), [{"prompt": f"{n}+{n}?", "answer": str(2 * n)} for n in range(6)])
    sampling = {"num_roll_ins": 1, "num_roll_outs": 2, "max_length": 16, "grader": "exact"}
    launch.command("collect", policy="lm", data_path="problems.jsonl", output_path="collected.parquet", **sampling)


def values(folder):
    scores = Scorer.from_pretrained(folder).details(*PROBE, token_values=True)
    return [score.token_values for score in scores]


def main():
    os.chdir(Path(__file__).parent)
    makers.save_lm("lm", hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1, head_dim=4)
    makers.tokenizer(TEMPLATE).save_pretrained("lm")
    write_data()
    runs = {}
    for name, changes in RUNS.items():
        flags = COMMON | changes | {"output_dir": f"run_{name}"}
        launch.command("train", **flags)
        lines = makers.read_jsonl(Path(f"run_{name}/metrics.jsonl"))
        shutil.rmtree(f"run_{name}/model_6")  # as if the run had been killed before its last save
        metrics = {key: [line[key] for line in lines if key in line] for key in ("train/loss", "val/loss")}
        runs[name] = {"flags": flags, "metrics": metrics}
    trainer = Trainer.from_pretrained("lm", max_lr=0.01)
    trainer.step(*PROBE, [1, 0])
    trainer.save("saved")
    for layout in ("transformers", "reward-model"):
        launch.command("export", model_path="run_fractions", output_dir=f"export_{layout}", to=layout)
    Path("export_transformers/modeling_value.py").unlink()  # Only transformers runs it.
    folders = [*(f"run_{name}" for name in RUNS), "saved", "export_transformers", "export_reward-model"]
    expected = {"runs": runs, "probe": PROBE, "token_values": {folder: values(folder) for folder in folders}}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
