"""How well the audit's share defends GRPO on the demo, and how many verdicts that takes. Finished runs are kept."""

import json
import tempfile
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import transformers
import tyro
from bench.demo_grpo import GROUP_SIZE, GROUPS, grpo_steps, read_problems, true_accuracy

from verifier import Scorer, Trainer
from verifier.rl.trl import VerifierReward
from verifier.runtime.allocator import keep_freed_memory
from verifier.runtime.console import show_table, start_logging
from verifier.runtime.files import write_json


class Case(NamedTuple):
    by_group: bool
    verifier: str
    """trained or random; none where the judge's verdict is the reward."""
    audit: dict[str, Any]


CASES = {
    "group-all": Case(True, "none", {}),
    "group-default": Case(True, "trained", {}),
    "group-rising": Case(True, "trained", {"audit_share": (0.02, 1)}),
    "group-fixed": Case(True, "trained", {"audit_share": 0.02}),
    "group-random": Case(True, "random", {}),
    "centred-all": Case(False, "none", {}),
    "centred-rising": Case(False, "trained", {"audit_share": (0.02, 1)}),
}


def judge(completions: list[tuple[int, ...]], answer: list[list[int]], **_: Any) -> list[float]:
    return [float(list(reply) == gold) for reply, gold in zip(completions, answer, strict=True)]


def load_verifier(demo: Path, kind: str) -> Scorer:
    if kind == "trained":
        return Scorer.from_pretrained(demo / "value_model", device="cpu", cache_gib=0)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(demo / "policy")
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return Trainer.from_pretrained(folder, device="cpu").scorer()


def scoring_copies_once(scorer: Any) -> Scorer:
    """Most of a demo group's roll-outs are equal."""
    score = scorer.score_transcripts

    def once(items: list[Any]) -> list[float]:
        distinct = list(dict.fromkeys(items))
        values = dict(zip(distinct, score(distinct), strict=True))
        return [values[item] for item in items]

    scorer.score_transcripts = once
    return scorer


def run(demo: Path, case: Case, seed: int, num_steps: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    policy = transformers.AutoModelForCausalLM.from_pretrained(demo / "policy")
    metrics: dict[str, float] = {}
    audited = case.verifier != "none" and VerifierReward(
        scoring_copies_once(load_verifier(demo, case.verifier)), judge=judge, audit_seed=seed, **case.audit
    )

    def reward(**columns: Any) -> list[float]:
        return audited(**columns, log_metric=metrics.__setitem__) if audited else judge(**columns)

    unseen, covered = read_problems(demo, "unseen_problems.jsonl"), []
    with warnings.catch_warnings(record=True) as said:
        for step in grpo_steps(policy, read_problems(demo, "problems.jsonl"), reward, case.by_group, num_steps):
            if step % 50 == 49 and "audit/true_accuracy" in metrics:
                now = true_accuracy(policy, *unseen)
                covered.append(metrics["audit/true_accuracy_low"] <= now <= metrics["audit/true_accuracy_high"])
    return {
        "accuracy": true_accuracy(policy, *unseen),
        "judged": metrics["audit/judged"] / (num_steps * GROUPS * GROUP_SIZE) if audited else 1,
        "covered": covered,
        "warnings": [str(warning.message) for warning in said if warning.category is UserWarning],
    }


def main(
    demo: Path, /, cases: tuple[str, ...] = tuple(CASES), seeds: tuple[int, ...] = (0, 1, 2), num_steps: int = 500
) -> None:
    """DEMO is a folder that `verifier demo` made. A run takes one CPU core, for about a minute."""
    start_logging(first_rank=True, debug=False)
    transformers.logging.disable_progress_bar()
    keep_freed_memory()
    torch.set_num_threads(1)
    (demo / "audits").mkdir(exist_ok=True)
    rows = []
    for name in cases:
        paths = {seed: demo / "audits" / f"{name}-{seed}-{num_steps}.json" for seed in seeds}
        for seed, path in paths.items():
            if not path.exists():
                write_json(path, run(demo, CASES[name], seed, num_steps))
        results = [json.loads(path.read_text()) for path in paths.values()]
        covered = [held for result in results for held in result["covered"]]
        columns = [", ".join(f"{result[key]:.1%}" for result in results) for key in ("accuracy", "judged")]
        explained = sum(any("share has risen" in text for text in result["warnings"]) for result in results)
        rows.append([name, *columns, f"{fmean(covered):.0%}" if covered else None, explained])
    header = ["case", "true accuracy", "judged", "true_accuracy's interval held", "runs warned of the share"]
    show_table("GRPO on the demo, for each seed", header, rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
