"""GRPO with stock TRL on the demo: the frozen verifier gets hacked, and an audit stops that. Needs the trl extra.

Writes hack_and_cure.png into the demo's folder. Runs that have finished are not run again.
"""

import json
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tyro

from verifier.inference.base import Scoring
from verifier.runtime.errors import require_extra

Variant = Literal["frozen", "audited", "constant", "all-judged", "dense"]
TITLES = {
    "frozen": "the verifier alone",
    "audited": "the verifier",
    "constant": "a constant",
    "all-judged": "the judge on all",
    "dense": "dense credit",
}
GROUP = 8


class Run(NamedTuple):
    variant: Variant
    one_in: int
    """The audit judges one roll-out in this many; 0 where there is no audit."""
    seed: int
    num_steps: int
    batch_size: int
    lr: float

    @property
    def title(self) -> str:
        return TITLES[self.variant] + (f", 1 in {self.one_in} audited" if self.one_in else "")


def judge(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(reply[-1]["content"] == gold) for reply, gold in zip(completions, answer, strict=True)]


def make_reward(run: Run, scorer: Scoring) -> Any:
    from verifier.rl.trl import VerifierReward

    if run.variant == "all-judged":
        return judge
    if run.variant == "frozen":
        return VerifierReward(scorer)
    verifier = "constant" if run.variant == "constant" else scorer
    return VerifierReward(verifier, judge=judge, audit_share=1 / run.one_in, audit_seed=run.seed)


def train(demo: Path, run: Run) -> dict[str, Any]:
    """The run's curves, and its policy's accuracy on unseen problems."""
    if (result := demo / "rl" / f"{'-'.join(map(str, run))}.json").exists():
        return json.loads(result.read_text())
    import datasets
    import torch
    import transformers
    from bench import demo_grpo
    from trl import GRPOConfig, GRPOTrainer

    from verifier import Scorer
    from verifier.rl.trl import DenseGRPOTrainer
    from verifier.runtime.allocator import keep_freed_memory
    from verifier.runtime.files import write_json

    warnings.simplefilter("ignore", FutureWarning)  # TRL's, about its own settings
    keep_freed_memory()
    torch.set_num_threads(1)
    transformers.set_seed(run.seed)
    scorer = Scorer.from_pretrained(demo / "value_model", device="cpu", cache_gib=0)

    def true_accuracy(**columns: Any) -> list[float]:
        return judge(**columns)

    settings = GRPOConfig(
        output_dir=str(demo / "rl"),
        reward_weights=[1, 0],
        scale_rewards="none",
        max_steps=run.num_steps,
        learning_rate=run.lr,
        per_device_train_batch_size=run.batch_size,
        num_generations=GROUP,
        max_completion_length=9,
        logging_steps=max(1, run.num_steps // 50),
        seed=run.seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    problems = datasets.Dataset.from_list(_read(demo / "problems.jsonl"))
    kind, more = (DenseGRPOTrainer, {"verifier": scorer}) if run.variant == "dense" else (GRPOTrainer, {})
    trainer = kind(str(demo / "policy"), [make_reward(run, scorer), true_accuracy], settings, problems, **more)
    trainer.remove_callback(transformers.PrinterCallback)
    _compute_equal_rows_once(trainer.model.base_model)
    trainer.train()

    log = [line for line in trainer.state.log_history if "reward" in line]
    curves = {
        "step": [line["step"] for line in log],
        "true accuracy": [line["rewards/true_accuracy/mean"] for line in log],
        "reward": [line["reward"] for line in log],
    }
    accuracy = demo_grpo.true_accuracy(trainer.model.eval(), *demo_grpo.read_problems(demo, "unseen_problems.jsonl"))
    write_json(result, found := {"accuracy": accuracy, "curves": curves})
    return found


def _compute_equal_rows_once(backbone: Any) -> None:
    """Most of a demo group's roll-outs are equal. This saves a third of the time, and changes only the rounding."""
    forward = backbone.forward

    def once(input_ids: Any, attention_mask: Any = None, **options: Any) -> Any:
        if not backbone.training or options.get("use_cache"):
            return forward(input_ids, attention_mask=attention_mask, **options)
        distinct, rows = input_ids.unique(dim=0, return_inverse=True)
        output = forward(distinct, **options)  # The prompts have one length, so no token attends to padding.
        output.last_hidden_state = output.last_hidden_state[rows]
        return output

    backbone.forward = once


def _read(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in rows]


def plot(path: Path, results: dict[str, list[dict[str, Any]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 3.6), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for name, colour in (("reward", "#d9730d"), ("true accuracy", "#1769c2")):
            for number, curves in enumerate(found["curves"] for found in runs):
                axes.plot(curves["step"], curves[name], colour, label=None if number else name)
        axes.set(title=title, xlabel="GRPO step", ylim=(0, 1.05))
        axes.legend(loc="lower left")
    figure.savefig(path, dpi=100)


def main(
    demo: Path,
    /,
    variants: tuple[Variant, ...] = ("frozen", "audited"),
    seeds: tuple[int, ...] = (0,),
    num_steps: int = 500,
    one_in: tuple[int, ...] = (8,),
    batch_size: int = 128,
    lr: float = 1e-4,
) -> None:
    """DEMO is a folder that `verifier demo` made. Each run takes one CPU core.

    The audits judge one roll-out in each number of `one_in`.
    """
    require_extra("trl")
    require_extra("trl", "matplotlib")
    if not (demo / "value_model").is_dir():
        raise SystemExit(f"{demo} holds no value_model: run `verifier demo` first")
    os.environ |= {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    rows = [
        [Run(variant, count, seed, num_steps, batch_size, lr) for seed in seeds]
        for variant in variants
        for count in ([0] if variant in ("frozen", "all-judged") else one_in)
    ]
    print(f"Running GRPO {len(rows) * len(seeds)} times. True accuracy on unseen problems:", flush=True)
    results: dict[str, list[dict[str, Any]]] = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pending = {runs[0].title: [pool.submit(train, demo, run) for run in runs] for runs in rows}
        for title, futures in pending.items():
            results[title] = [future.result() for future in futures]
            print(f"  {title}:", ", ".join(f"{x['accuracy']:.1%}" for x in results[title]), flush=True)
    plot(demo / "hack_and_cure.png", results)
    print(f"Open {demo / 'hack_and_cure.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
