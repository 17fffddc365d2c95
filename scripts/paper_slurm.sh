#!/usr/bin/env bash
# The paper's run on 128 GPUs. In the repository's root: sbatch scripts/paper_slurm.sh [FLAGS].
# That folder and $SCRATCH must be shared by the nodes.
#SBATCH --job-name=verifier
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
set -uo pipefail

# Ten minutes before the time limit Slurm sends SIGTERM. torchrun.sh lets the save take that long.
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
began=$SECONDS

srun scripts/torchrun.sh --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:29500" \
    -m verifier.train \
    --model-path deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B \
    --data-path VGS-AI/OpenR1-VM --data-num-response 56 \
    --num-steps 12170 --total-batch-size 1024 --max-lr 1e-4 \
    --save-every 486 --eval-every 486 \
    --run-name multi_node_run --compile "$@"
status=$?

# Queue again after a stop that came late, and not after a mistake, which shows early.
if ((status != 0 && SECONDS - began > 3600 && ${SLURM_RESTART_COUNT:-0} < 10)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
