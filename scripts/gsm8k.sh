#!/usr/bin/env bash
# Train SmolLM2-135M to verify GSM8K solutions, and test it on problems that it has not seen.
# Usage: scripts/gsm8k.sh DATA [OUTPUT_DIR]. Run it again to resume.
# DATA holds one problem a line in the grouped text layout. GSM8K's training problems, with their worked
# solutions, lie beside it as problems.jsonl.
set -euo pipefail
data=${1:?usage: scripts/gsm8k.sh DATA [OUTPUT_DIR]}
out=${2:-runs/gsm8k}

mkdir -p "$out"
python - "$data" "$out" <<'PYTHON'
import json, random, re, sys
from pathlib import Path

data, out = map(Path, sys.argv[1:])
read = lambda path: [json.loads(line) for line in path.open(encoding="utf-8-sig") if line.strip()]
rows = read(data)
random.Random(0).shuffle(rows)

worked = []  # Each worked solution, against itself when it stops a step early.
for row in read(data.with_name("problems.jsonl")):
    *steps, gold = row["answer"].splitlines()
    gold, early = gold.removeprefix("#### ").replace(",", ""), re.findall(r"=([\d.]+)>>", "".join(steps[:-1]))
    if early and float(early[-1]) != float(gold):
        completions = ["\n".join([*steps, f"A: {gold}"]), "\n".join([*steps[:-1], f"A: {early[-1]}"])]
        worked.append({"prompt": row["question"], "completions": completions, "labels": [1, 0]})

for name, split in {"test": rows[:300], "validation": rows[300:400], "train": rows[400:] + worked}.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))
PYTHON

verifier train --model-path HuggingFaceTB/SmolLM2-135M-Instruct --output-dir "$out/model" \
    --data-path "$out/train.jsonl" --validation-data-path "$out/validation.jsonl" --max-length 1024 \
    --train-bt-model --freeze-layers 20 --total-batch-size 32 --small-group-size 8 --max-lr 2e-4 \
    --num-steps 120 --save-every 60 --eval-every 60
verifier evaluate --model-path "$out/model" --data-path "$out/test.jsonl" --output-dir "$out/report"
