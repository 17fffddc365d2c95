# SmolLM2-135M as a verifier of GSM8K solutions, on two CPU cores. docs/quality.md has the result and the ablations.
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
max-length: 1024

# 86% of the solutions are correct, and the lesson is in the contrast within a problem.
balance-labels: true
num-epochs: 1
total-batch-size: 16
max-lr: 3.0e-4

# Train layers 13 to 18 of 30: a third of the cost of training all of them.
keep-layers: 18
freeze-layers: 12

# No problem is held out, and the last checkpoint is the result.
eval-every: 0
save-every: 100
max-keep-ckpts: 2
