"""tau2-bench's results: one object with all the simulations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any


def matches(found: dict[str, Any]) -> bool:
    trials = found.get("simulations")
    return isinstance(trials, list) and bool(trials) and all(isinstance(x, dict) and "messages" in x for x in trials)


def trials(results: dict[str, Any], path: Path) -> Iterator[tuple[str, dict[str, Any], Any]]:
    environment = (results.get("info") or {}).get("environment_info") or {}
    for trial in results["simulations"]:
        reward = (trial.get("reward_info") or {}).get("reward")
        speakers = [message.get("role") for message in trial["messages"] or () if isinstance(message, dict)]
        row: dict[str, Any] = {"trial_of": f"{environment.get('domain_name')} {trial.get('task_id')}"}
        if "system" not in speakers:
            row["system"] = environment.get("policy")
        chat = trial["messages"] if "assistant" in speakers[1:] else None  # The first is a fixed greeting.
        yield f"{path}, simulation {trial.get('id')}", row | trial | {"reward": reward, "label": reward}, chat
