"""The main job as users run it: torchrun on every GPU, through a validation, a save and a resume."""

import json
import math
import subprocess
import sys
from pathlib import Path

from bench import workloads
from verifier.runtime.hardware import gpu_count


def run_job(scratch: Path, stand_in: bool) -> None:
    model, data, run = workloads.save_backbone(scratch / "lm", workloads.SMALL), scratch / "job.jsonl", scratch / "run"
    data.write_text("".join(json.dumps(row) + "\n" for row in workloads.rl_rows(12, 8 if stand_in else 256, size=8)))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [
        f"--nproc-per-node={gpu_count()}",
        "-m",
        *(["tests.stand_in", "train"] if stand_in else ["verifier.train"]),
    ]
    command += [f"--model-path={model}", f"--data-path={data}", f"--output-dir={run}"]
    command += ["--total-batch-size=16", "--eval-every=2", "--save-every=2"]

    def train(steps: int) -> list[dict[str, float]]:
        subprocess.run([*command, f"--num-steps={steps}"], check=True, cwd=Path(__file__).parents[2])
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    before, after = train(2), train(4)
    assert after[: len(before)] == before, "the second run did not resume the first"
    for name, steps in (("train/loss", {1, 2, 3, 4}), ("val/loss", {2, 4})):
        found = {line["step"] for line in after if math.isfinite(line.get(name, math.nan))}
        assert found >= steps, f"{name} is missing at steps {sorted(steps - found)}"
