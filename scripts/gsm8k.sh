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
import json, random, sys
from pathlib import Path

data, out = map(Path, sys.argv[1:])
read = lambda path: [json.loads(line) for line in path.open(encoding="utf-8-sig") if line.strip()]
rows = read(data)
random.Random(0).shuffle(rows)
worked = [
    {"prompt": row["question"], "completions": [row["answer"].replace("#### ", "A: ")], "labels": [1]}
    for row in read(data.with_name("problems.jsonl"))
]
splits = {"test": rows[:300], "validation": rows[300:400], "train": rows[400:], "with_worked": rows[400:] + worked}
for name, split in splits.items():
    (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))
PYTHON

both=(--validation-data-path "$out/validation.jsonl" --max-length 1024 --num-labels 1 --save-every 100)
# First learn what solutions look like, at every token. Then learn to rank those of one problem.
verifier train "${both[@]}" --model-path HuggingFaceTB/SmolLM2-135M-Instruct --data-path "$out/with_worked.jsonl" \
    --lm-loss-weight 1 --total-batch-size 16 --max-lr 3e-4 --num-steps 200 --output-dir "$out/tokens"
verifier train "${both[@]}" --model-path "$out/tokens" --data-path "$out/train.jsonl" --train-bt-model \
    --freeze-layers 20 --total-batch-size 32 --small-group-size 8 --max-lr 2e-4 --num-steps 120 --output-dir "$out/pairs"
verifier evaluate --model-path "$out/pairs" --data-path "$out/test.jsonl" --output-dir "$out/report"
