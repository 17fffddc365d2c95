"""One GRPO run in stock TRL, and then the policy's accuracy on held-out problems. Run it again to resume."""

import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import tyro
from cpu_speedup import share_prefixes
from datasets import Dataset
from peft import LoraConfig
from problems import GROUP_SIZE, HELD_OUT_SAMPLES, MAX_NEW_TOKENS, STEP_SIZE, TEMPERATURE, is_correct, read_rows
from trl import GRPOConfig, GRPOTrainer

from verifier.rl.trl import DenseGRPOTrainer, VerifierReward


@dataclass(frozen=True)
class Config:
    policy: str
    problems: Path
    held_out: Path
    result: Path
    """The JSON file to write. Checkpoints go beside it."""
    num_steps: int
    seed: int
    verifier: str | None = None
    """A server's URL, or `constant`. Without it, the judge is the reward."""
    audit_share: tuple[float, ...] = (0.125, 1.0)
    """A fixed share, or the least and the most. At 0 there is no judge."""
    dense: bool = False


class Judge:
    """Counts its verdicts."""

    __name__ = "judge"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._verdicts = tokenizer, 0
        self.end_ids = {tokenizer.eos_token_id}

    def __call__(self, completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        self._verdicts += len(answer)
        return self.grade(completion_ids, answer)

    def accuracy(self, completion_ids: list[list[int]], answer: list[str], log_metric: Any, **_: Any) -> list[float]:
        """Only for the log: TRL calls it after the reward, and gives it no weight."""
        log_metric("verdicts", self._verdicts)
        self._verdicts = 0
        return self.grade(completion_ids, answer)

    def grade(self, replies: list[list[int]], answers: list[str]) -> list[float]:
        """A reply that was cut off is wrong."""
        texts = self._tokenizer.batch_decode(replies, skip_special_tokens=True)
        return [
            float(not self.end_ids.isdisjoint(ids) and is_correct(text, answer))
            for ids, text, answer in zip(replies, texts, answers, strict=True)
        ]


class Progress(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "verdicts" in logs and state.global_step % 5 == 0:
            curves, name = _curves(state), Path(args.output_dir).name
            done = f"{sum(curves['accuracy'][-5:]) / 5:.0%} correct, {sum(curves['verdicts']):.0f} verdicts"
            print(f"  {name}: step {state.global_step} of {state.max_steps}, {done}", flush=True)


def make_reward(config: Config, judge: Judge) -> Any:
    if config.verifier is None:
        return judge
    if not any(config.audit_share):
        return VerifierReward(config.verifier)
    return VerifierReward(config.verifier, judge=judge, audit_share=config.audit_share, audit_seed=config.seed)


def make_trainer(config: Config, tokenizer: Any, judge: Judge) -> Any:
    gpu = torch.cuda.is_available()
    settings = GRPOConfig(
        output_dir=str(config.result.parent),
        reward_weights=[1, 0],
        scale_rewards="none",
        max_steps=config.num_steps,
        learning_rate=5e-4,
        lr_scheduler_type="constant",
        per_device_train_batch_size=STEP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_NEW_TOKENS,
        temperature=TEMPERATURE,
        seed=config.seed,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not gpu,
        bf16=gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        gradient_checkpointing=False,
        logging_steps=1,
        save_steps=5,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )
    layers = transformers.AutoConfig.from_pretrained(config.policy).num_hidden_layers
    lora = LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(layers // 2, layers)),
        task_type="CAUSAL_LM",
    )
    transformers.set_seed(config.seed)  # for the adapters' first weights
    trainer = (DenseGRPOTrainer if config.dense else GRPOTrainer)(
        model=config.policy,
        reward_funcs=[make_reward(config, judge), judge.accuracy],
        args=settings,
        train_dataset=Dataset.from_list(read_rows(config.problems)),
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[Progress()],
        **({"verifier": config.verifier} if config.dense else {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    judge.end_ids.update(trainer.eos_token_ids)
    if not gpu and trainer.model.config.model_type in ("llama", "qwen2"):
        share_prefixes(trainer.model.get_base_model(), TEMPERATURE)
    return trainer


def held_out_accuracy(trainer: Any, judge: Judge, problems: list[dict[str, Any]]) -> float:
    """Sampled as in training."""
    samples, verdicts = [problem for problem in problems for _ in range(HELD_OUT_SAMPLES)], []
    for start in range(0, len(samples), 2 * STEP_SIZE):
        batch = samples[start : start + 2 * STEP_SIZE]
        inputs = trainer.processing_class.apply_chat_template(
            [problem["prompt"] for problem in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(trainer.model.device)
        ids = trainer.model.eval().generate(**inputs, generation_config=trainer.generation_config)
        verdicts += judge.grade(ids[:, inputs["input_ids"].shape[1] :].tolist(), [x["answer"] for x in batch])
    return sum(verdicts) / len(verdicts)


def latest_checkpoint(folder: Path) -> tuple[str | None, Any]:
    """And its state, which is written last, so that a save that was interrupted lacks it."""
    for path in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(path.name.split("-")[1])):
        with suppress(FileNotFoundError, ValueError):
            return str(path), transformers.TrainerState.load_from_json(path / "trainer_state.json")
    return None, transformers.TrainerState()


def main(config: Config) -> None:
    warnings.simplefilter("ignore", FutureWarning)  # TRL's, about its own settings
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.policy, padding_side="left")
    judge = Judge(tokenizer)
    trainer = make_trainer(config, tokenizer, judge)
    last, state = latest_checkpoint(config.result.parent)
    if state.global_step == config.num_steps:  # TRL would take a step past the end.
        trainer.model.load_adapter(last, "default")
        trainer.state = state
    else:
        trainer.train(resume_from_checkpoint=last)

    transformers.set_seed(config.seed)
    accuracy = held_out_accuracy(trainer, judge, read_rows(config.held_out))
    unfinished = config.result.with_suffix(".partial")
    unfinished.write_text(json.dumps({"held_out": accuracy, **_curves(trainer.state)}))
    unfinished.replace(config.result)
    print(f"  {config.result.parent.name}: {accuracy:.1%} correct on held-out problems", flush=True)


def _curves(state: Any) -> dict[str, list[float]]:
    steps = [line for line in state.log_history if "verdicts" in line]
    return {"accuracy": [x["rewards/accuracy/mean"] for x in steps], "verdicts": [x["verdicts"] for x in steps]}


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
