#!/usr/bin/env bash
# Train a verifier of GSM8K solutions, and test it on unseen problems beside an n-gram baseline.
# Usage: recipes/gsm8k/run.sh TRAIN TEST [OUTPUT_DIR]. Run it again to resume.
set -euo pipefail
usage="usage: recipes/gsm8k/run.sh TRAIN TEST [OUTPUT_DIR]"
train=${1:?$usage}
test=${2:?$usage}
out=${3:-runs/gsm8k}
recipe=$(dirname "$0")
export PYTHONPATH=$recipe${PYTHONPATH:+:$PYTHONPATH}

mkdir -p "$out"
python "$recipe/ngram_baseline.py" "$train" "$test" "$out/ngram.jsonl"
verifier train --config "$recipe/train.yaml" --data-path "$train" --output-dir "$out/model"
verifier evaluate --model-path "$out/model" --data-path "$test" --compare "$out/ngram.jsonl" --output-dir "$out/report"
