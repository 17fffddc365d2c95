# SmolLM2-360M as a verifier of GSM8K solutions, on two CPU cores. docs/quality.md has the result and the ablations.
model-path: HuggingFaceTB/SmolLM2-360M-Instruct
max-length: 1024

# 86% of the solutions are correct, and the lesson is in the contrast within a problem.
balance-labels: true
objective: outcome_and_pairs:OutcomeAndPairs # beside this file, which run.sh puts on PYTHONPATH
num-steps: 480
total-batch-size: 16
max-lr: 2.0e-4

# Train layers 22 to 24 of 32. Layer 24 was the best and deepest probed, and frozen layers need no backward pass.
keep-layers: 24
freeze-layers: 21

# Validation is slow on a CPU, so it runs only before the first step and after the last.
eval-size: 64
eval-every: 480
save-every: 100
max-keep-ckpts: 2
