"""Step labels against outcomes on the demo's task, a digit to a step: the F1 at finding the first wrong digit."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import tyro
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from verifier.data.io.writers import write_rows

TRAIN_FLAGS = (
    "--total-batch-size 128 --small-group-size 8 --max-lr 5e-4 --lm-loss-weight 0.1 --no-gradient-checkpointing"
)


def as_steps(demo: Path, name: str, tokenizer: PreTrainedTokenizerFast) -> list[dict[str, object]]:
    """A step is labelled correct if it and all before it are, as in Math-Shepherd. Replies of six digits only."""
    rows = []
    for row in pq.read_table(demo / name).to_pylist():
        for roll_in, roll_out in zip(row["roll_in_ids"], row["roll_outs_ids"], strict=True):
            reply = tokenizer.decode(roll_in + roll_out).partition("<|assistant|>")[2].removesuffix("<|end|>")
            if reply.isdigit() and len(reply) == len(row["answer"]):
                labels = [row["answer"].startswith(reply[: i + 1]) for i in range(len(reply))]
                first_error = labels.index(False) if False in labels else -1
                facts = {"labels": labels, "outcome": all(labels), "first_error": first_error}
                rows.append({"prompt": row["prompt"], "completions": list(reply), **facts})
    return rows


def main(demo: Path, /, num_steps: int = 1200) -> None:
    """DEMO is a folder that `verifier demo` made."""
    out = demo / "steps"
    tokenizer, policy = (
        PreTrainedTokenizerFast.from_pretrained(demo / "policy"),
        AutoModelForCausalLM.from_pretrained(demo / "policy"),
    )
    tokenizer.add_tokens([AddedToken("\n\n", normalized=False)])  # which joins steps, and the demo has no token for
    policy.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (policy, tokenizer):
        part.save_pretrained(out / "base")
    write_rows(out / "train.jsonl", lambda: as_steps(demo, "roll_outs.parquet", tokenizer))
    write_rows(out / "test.jsonl", lambda: as_steps(demo, "unseen_roll_outs.parquet", tokenizer))

    def verifier(*words: object) -> None:
        subprocess.run([sys.executable, "-m", "verifier", *map(str, words)], check=True, stdout=subprocess.DEVNULL)

    for key in ("labels", "outcome"):
        model, data = ("--model-path", out / "base"), ("--steps", "--label-key", key, "--data-path")
        length = ("--num-steps", num_steps, "--eval-every", 0, "--save-every", num_steps)
        verifier("train", *model, *data, out / "train.jsonl", "--output-dir", out / key, *length, *TRAIN_FLAGS.split())
        report = ("--first-error-key", "first_error", "--output-dir", out / f"{key}_report")
        verifier("evaluate", "--model-path", out / key, *data, out / "test.jsonl", *report)
        print(f"trained on {key}: F1 {json.loads((out / f'{key}_report/summary.json').read_text())['process_f1']:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
