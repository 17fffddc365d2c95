"""How this folder was made, with commit 58d19f4 first on PYTHONPATH. Later code must not make it again."""

import json
import os
import shutil
from pathlib import Path

from tests import launch, makers
from tests.training.test_resume import train_until
from verifier import Scorer, Trainer

TEMPLATE = (  # As in Qwen3's, only the last reply has a block for reasoning.
    "<s>{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n"
    "{% endif %}{{ m.content }}<end>\n{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHORT = {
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
    "tasks": {"data_path": "tasks.jsonl"},
    "columns": {"data_path": "columns.jsonl"},
    "turns": {"data_path": "turns.jsonl", "prompt_value": True},
    "mixed": {"data_path": "collected.parquet,text.jsonl", "data_weights": (1, 1), "balance_labels": False},
}
PROBE = ["1+1?"] * 2, ["Two.\n\nSo 2", "Three.\n\nSo 3"]


def write_data():
    def write(name, row, problems=6):
        rows = [row(n, right) | {"label": right} for n in range(problems) for right in (0, 1)]
        makers.write_jsonl(Path(f"{name}.jsonl"), rows)

    def text(n, right):
        return {"prompt": f"{n}+{n}?", "completion": str(2 * n + 1 - right)}

    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]}

    write("text", text, 136)
    write("tasks", lambda n, right: chat(f"{n}+{n}{'?!'[right]}", str(2 * n + 1 - right)) | {"task_id": n})
    write("turns", lambda n, right: chat(f"{n}+{n}?", "Hm.", "Go on.", str(2 * n + 1 - right)))
    write(
        "columns", lambda n, right: text(n, right) | {"system": "Add.", "input": "ab"[right], "finished": bool(right)}
    )
    makers.write_jsonl(Path("problems.jsonl"), [{"prompt": f"{n}*2?", "answer": str(2 * n)} for n in range(6)])
    sampling = {"num_roll_ins": 1, "num_roll_outs": 2, "max_length": 16, "grader": "exact"}
    launch.command("collect", policy="lm", data_path="problems.jsonl", output_path="collected.parquet", **sampling)


def curves(run, *keys):
    return {key: launch.column(Path(run), key) for key in keys}


def main():
    os.chdir(Path(__file__).parent)
    makers.save_lm("lm", hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1, head_dim=4)
    makers.tokenizer(TEMPLATE).save_pretrained("lm")
    write_data()
    runs = {}
    for name, changes in RUNS.items():
        flags = SHORT | changes | {"model_path": "lm", "output_dir": f"run_{name}"}
        launch.command("train", **flags)
        shutil.rmtree(f"run_{name}/model_6")  # as if the run had been killed before its last save
        runs[name] = {"flags": flags, "metrics": curves(f"run_{name}", "train/loss", "val/loss", "val/n_rollouts")}
    flags = {"model_path": "lm", "data_path": "text.jsonl", "output_dir": "run_defaults"}
    for stop in (3, 6):  # of 4,000 steps
        launch.Forked(1, train_until, stop, **flags).wait()
    shutil.rmtree("run_defaults/model_6")
    defaults = {"flags": flags, "metrics": curves("run_defaults", "train/loss", "train/lr")}
    trainer = Trainer.from_pretrained("lm", max_lr=0.01)
    trainer.step(*PROBE, [1, 0])
    trainer.save("saved")
    folders = [*(f"run_{name}" for name in RUNS), "run_defaults", "saved"]
    values = {folder: Scorer.from_pretrained(folder).token_values(*PROBE) for folder in folders}
    expected = {"runs": runs, "defaults": defaults, "probe": PROBE, "token_values": values}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
