#!/usr/bin/env bash
# RL on the demo's policy, with the demo's verifier over HTTP: scripts/demo_rl.sh DEMO_FOLDER SEED [VARIANT...]
# Prints each resulting policy's true accuracy on the unseen problems.
set -euo pipefail
demo=$1 seed=$2 port=${PORT:-8000} scripts=$(dirname "$0")
shift 2
(($#)) || set -- verifier true dense shuffled expert

python -m verifier.serve --model-path "$demo/value_model" --port "$port" --cache-gib 0 &
trap 'kill $!' EXIT
shared=(--policy "$demo/policy" --verifier "http://127.0.0.1:$port" --data-path "$demo/problems.jsonl"
    --max-new-tokens 9 --batch-size 128 --seed "$seed")
grpo=(python "$scripts/grpo.py" "${shared[@]}" --lr 2e-4 --num-steps 150 --eval-every 150 --audit-share 0)

for variant; do
    out=$demo/rl/$variant policy=$demo/rl/$variant/best
    mkdir -p "$out"
    case $variant in
        verifier) "${grpo[@]}" --output-dir "$out" ;;
        true) "${grpo[@]}" --output-dir "$out" --verifier-weight 0 --answer-weight 1 ;;
        dense) "${grpo[@]}" --output-dir "$out" --dense-weight 0.5 ;;
        shuffled) "${grpo[@]}" --output-dir "$out" --shuffle-rewards ;;
        expert) python "$scripts/expert_iteration.py" "${shared[@]}" --output-dir "$policy" \
            --lr 2e-4 --rounds 150 --steps-per-round 1 --buffer-size 256 ;;
    esac > "$out/log.txt" 2>&1
    echo "$variant: $(python -m verifier.collect --policy "$policy" --data-path "$demo/unseen_problems.jsonl" \
        --output-path "$out/roll_outs.jsonl" --num-roll-ins 0 --num-roll-outs 8 --grader exact \
        --temperature 1 --top-p 1 --max-length 17 --concurrency 1024 | tail -n 1)"
done
