"""Expert iteration with torchrl: sample, reward by the verifier, keep the best, fine-tune. Needs the torchrl extra."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from verifier.rl.torchrl import VerifierTransform  # first, as it says how to install torchrl
from verifier.runtime.errors import require_extra

# isort: split
from tensordict import TensorDict
from torchrl.data import ListStorage, ReplayBuffer
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv


@dataclass(frozen=True)
class Config:
    policy: str
    verifier: str
    """A value model's path, or the URL of `verifier serve`."""
    data_path: Path
    """JSONL problems."""
    output_dir: Path
    prompt_key: str = "prompt"
    rounds: int = 100
    problems_per_round: int = 16
    group_size: int = 8
    top_k: int = 2
    """Keep this many of each problem's roll-outs."""
    tie_width: float = 0.25
    """Rewards rank in steps this wide. Ranked exactly, the wrong answers that the verifier overrates come first."""
    buffer_size: int = 512
    steps_per_round: int = 4
    batch_size: int = 16
    max_new_tokens: int = 1024
    lr: float = 1e-5
    ray: bool = False
    """Collect the next round in a Ray actor while this one trains. On GPUs it takes a second one."""
    seed: int = 0


def load_policy(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), AutoTokenizer.from_pretrained(
        name, padding_side="left"
    )


class Collector:
    def __init__(self, config: Config, policy: tuple[Any, Any] | None = None) -> None:
        torch.manual_seed(config.seed)
        self.config, (self.model, self.tokenizer) = config, policy or load_policy(config.policy)
        chat = ChatEnv(batch_size=(config.problems_per_round * config.group_size,), tokenizer=self.tokenizer)
        self.env = chat.append_transform(VerifierTransform(config.verifier))

    def collect(self, problems: list[str], weights: Any = None) -> list[TensorDict]:
        """Each problem's roll-outs in turn."""
        if weights:
            self.model.load_state_dict(weights)
        queries = [problem for problem in problems for _ in range(self.config.group_size)]
        chats = [[{"role": "user", "content": query}] for query in queries]
        prompts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = (
            self.model.eval()
            .generate(**prompts.to(self.model.device), do_sample=True, max_new_tokens=self.config.max_new_tokens)
            .cpu()
        )
        replies = output[:, prompts["input_ids"].shape[1] :]
        ends = torch.isin(replies, torch.tensor(self.model.generation_config.eos_token_id))
        real = ends.cumsum(1) - ends.int() == 0  # up to and with the first end of turn

        state = self.env.reset(TensorDict(query=queries, batch_size=len(queries)))
        texts = self.tokenizer.batch_decode(replies, skip_special_tokens=True)
        full = [[*chat, {"role": "assistant", "content": text}] for chat, text in zip(chats, texts, strict=True)]
        state["history"].full = History.from_chats(full)
        rewards = self.env.step(state.set("finished", ends.any(1)))["next", "reward"]

        roll_outs = []
        for i, reward in enumerate(rewards):
            prompt = prompts["input_ids"][i][prompts["attention_mask"][i].bool()].cpu()
            roll_outs.append(TensorDict(prompt_ids=prompt, reply_ids=replies[i][real[i]], reward=reward))
        return roll_outs


def fine_tuning_loss(model: Any, batch: Any) -> torch.Tensor:
    ids = [torch.cat([item["prompt_ids"], item["reply_ids"]]) for item in batch]
    labels = [torch.cat([torch.full_like(item["prompt_ids"], -100), item["reply_ids"]]) for item in batch]
    pad = torch.nn.utils.rnn.pad_sequence
    return model(pad(ids, True).to(model.device), labels=pad(labels, True, -100).to(model.device), use_cache=False).loss


def main(config: Config) -> None:
    rows = [json.loads(line) for line in config.data_path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    problems, rng = list(dict.fromkeys(row[config.prompt_key] for row in rows)), random.Random(config.seed)
    torch.manual_seed(config.seed)
    model, tokenizer = load_policy(config.policy)
    optimizer, steps = torch.optim.AdamW(model.parameters(), config.lr), config.rounds * config.steps_per_round
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    buffer = ReplayBuffer(storage=ListStorage(config.buffer_size), collate_fn=list)

    if config.ray:
        require_extra("ray")
        import ray

        actor: Any = ray.remote(Collector).options(num_gpus=int(torch.cuda.is_available())).remote(config)
        pending = actor.collect.remote(rng.sample(problems, config.problems_per_round))
    else:
        collector = Collector(config, (model, tokenizer))
    for number in range(1, config.rounds + 1):
        chosen = rng.sample(problems, config.problems_per_round)
        roll_outs = ray.get(pending) if config.ray else collector.collect(chosen)
        if config.ray and number < config.rounds:
            pending = actor.collect.remote(chosen, {name: w.cpu() for name, w in model.state_dict().items()})

        for start in range(0, len(roll_outs), config.group_size):
            group = roll_outs[start : start + config.group_size]
            group.sort(key=lambda roll_out: -int(roll_out["reward"].item() / config.tie_width))
            buffer.extend(group[: config.top_k])
        for _ in range(config.steps_per_round):
            fine_tuning_loss(model.train(), buffer.sample(config.batch_size)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        reward = sum(roll_out["reward"].item() for roll_out in roll_outs) / len(roll_outs)
        print(f"round {number}/{config.rounds}  reward {reward:.3f}  buffer {len(buffer)}", flush=True)
    model.save_pretrained(config.output_dir)
    tokenizer.save_pretrained(config.output_dir)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
