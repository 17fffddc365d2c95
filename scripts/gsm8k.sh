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

both=(--validation-data-path "$out/validation.jsonl" --total-batch-size 16 --max-length 1024 --num-labels 1 --save-every 100)
verifier train "${both[@]}" --model-path HuggingFaceTB/SmolLM2-135M-Instruct --data-path "$out/with_worked.jsonl" \
    --lm-loss-weight 1 --max-lr 3e-4 --num-steps 200 --eval-every 200 --output-dir "$out/tokens"
