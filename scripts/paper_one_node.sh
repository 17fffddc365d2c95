#!/usr/bin/env bash
# The paper's run on one node. Flags given to this script are passed on, and override these.
set -euo pipefail
exec "$(dirname "$0")/torchrun.sh" --standalone --nproc-per-node "${NPROC:-gpu}" -m verifier.train \
    --model-path deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B \
    --data-path VGS-AI/OpenR1-VM --data-num-response 56 \
    --num-steps 12170 --total-batch-size 64 --max-lr 1e-4 \
    --save-every 486 --eval-every 486 \
    --run-name single_node_run --compile "$@"
