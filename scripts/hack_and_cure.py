"""GRPO with stock TRL on the demo: the frozen verifier gets hacked, and an audit stops that. Needs the trl extra.

Writes hack_and_cure.png into the demo's folder. Runs that have finished are not run again.
"""

import json
import multiprocessing
import os
import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from verifier.runtime.errors import require_extra

Variant = Literal["frozen", "audited", "all-judged", "labels-only", "random-verifier", "dense"]
TITLES = {
    "frozen": "the verifier alone",
    "audited": "the verifier, 1 in 8 audited",
    "all-judged": "the judge on all",
    "labels-only": "the judge on 1 group in 8, no verifier",
    "random-verifier": "a verifier of random weights, 1 in 8 audited",
    "dense": "audited, with dense credit",
}
GROUP, BATCH = 8, 128


def judge(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(reply[-1]["content"] == gold) for reply, gold in zip(completions, answer, strict=True)]


def labels_only(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Whole groups, since a label with nothing to compare it to teaches nothing. The others get no advantage."""
    groups = random.sample(range(len(answer) // GROUP), len(answer) // GROUP // 8)
    return [label * (row // GROUP in groups) for row, label in enumerate(judge(completions, answer))]


def run(demo: Path, variant: Variant, seed: int, num_steps: int) -> dict[str, Any]:
    if (result := demo / "rl" / f"{variant}-{seed}-{num_steps}.json").exists():
        return json.loads(result.read_text())
    import datasets
    import torch
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    from verifier import Scorer, Trainer
    from verifier.rl.trl import DenseGRPOTrainer, VerifierReward
    from verifier.runtime.allocator import keep_freed_memory
    from verifier.runtime.files import write_json

    warnings.simplefilter("ignore", FutureWarning)  # TRL's, about its own settings
    keep_freed_memory()
    torch.set_num_threads(1)
    transformers.set_seed(seed)
    scorer = Scorer.from_pretrained(demo / "value_model", device="cpu", cache_gib=0)
    if variant == "random-verifier":
        untrained = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(demo / "policy")
        )
        untrained.save_pretrained(folder := demo / "rl" / f"random-{seed}")
        scorer = Trainer.from_pretrained(folder, tokenizer_path=str(demo / "policy"), seed=seed, device="cpu").scorer()
    without_verifier = {"all-judged": judge, "labels-only": labels_only}
    reward = without_verifier.get(variant) or VerifierReward(scorer, judge=None if variant == "frozen" else judge)

    def true_accuracy(**columns: Any) -> list[float]:
        return judge(**columns)

    settings = GRPOConfig(
        output_dir=str(demo / "rl"),
        reward_weights=[1, 0],
        scale_rewards="batch",
        max_steps=num_steps,
        learning_rate=1e-4,
        per_device_train_batch_size=BATCH,
        num_generations=GROUP,
        max_completion_length=9,
        logging_steps=max(1, num_steps // 50),
        seed=seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    problems = datasets.Dataset.from_list(_read(demo / "problems.jsonl"))
    kind, more = (DenseGRPOTrainer, {"verifier": scorer}) if variant == "dense" else (GRPOTrainer, {})
    trainer = kind(str(demo / "policy"), [reward, true_accuracy], settings, problems, **more)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()

    unseen, tokenizer = _read(demo / "unseen_problems.jsonl") * GROUP, trainer.processing_class
    prompts = tokenizer.apply_chat_template(
        [x["prompt"] for x in unseen], add_generation_prompt=True, return_tensors="pt"
    )
    made = trainer.model.eval().generate(**prompts, do_sample=True, top_k=0, max_new_tokens=9)
    replies = tokenizer.batch_decode(made[:, prompts["input_ids"].shape[1] :])
    right = [reply.startswith(row["answer"] + tokenizer.eos_token) for reply, row in zip(replies, unseen, strict=True)]
    log = [line for line in trainer.state.log_history if "reward" in line]
    curves = {
        "step": [line["step"] for line in log],
        "true accuracy": [line["rewards/true_accuracy/mean"] for line in log],
        "reward": [line["reward"] for line in log],
    }
    write_json(result, found := {"accuracy": float(np.mean(right)), "curves": curves})
    return found


def _read(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in rows]


def plot(path: Path, results: dict[Variant, list[dict[str, Any]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 3.6), layout="constrained")
    for axes, (variant, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for name, colour in (("reward", "#d9730d"), ("true accuracy", "#1769c2")):
            for number, curves in enumerate(found["curves"] for found in runs):
                axes.plot(curves["step"], curves[name], colour, label=None if number else name)
        axes.set(title=TITLES[variant], xlabel="GRPO step", ylim=(0, 1.05))
        axes.legend(loc="lower left")
    figure.savefig(path, dpi=100)


def main(
    demo: Path,
    /,
    variants: tuple[Variant, ...] = ("frozen", "audited"),
    seeds: tuple[int, ...] = (0,),
    num_steps: int = 500,
) -> None:
    """DEMO is a folder that `verifier demo` made. Each run takes one CPU core."""
    require_extra("trl")
    require_extra("trl", "matplotlib")
    if not (demo / "value_model").is_dir():
        raise SystemExit(f"{demo} holds no value_model: run `verifier demo` first")
    os.environ |= {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    print(
        f"Running GRPO for {num_steps} steps, {len(variants) * len(seeds)} times. True accuracy on unseen problems:",
        flush=True,
    )
    results: dict[Variant, list[dict[str, Any]]] = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pending = {
            variant: [pool.submit(run, demo, variant, seed, num_steps) for seed in seeds] for variant in variants
        }
        for variant, futures in pending.items():
            results[variant] = [future.result() for future in futures]
            print(f"  {TITLES[variant]}:", ", ".join(f"{x['accuracy']:.1%}" for x in results[variant]), flush=True)
    plot(demo / "hack_and_cure.png", results)
    print(f"Open {demo / 'hack_and_cure.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
