"""A folder's `HeadRecord`: its own, else what its run's settings or its architecture say."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from verifier.data.render.prompt_format import RECORD_FILE as PROMPT_FORMAT_FILE
from verifier.models.head_record import HeadRecord, Tokens
from verifier.models.heads import Head
from verifier.models.io.folders import STATE_FILE, checkpoints, run_settings, validation_of
from verifier.runtime.errors import UserError
from verifier.runtime.files import read_json

RECORD_KEY = "verifier_head"  # in config.json


def read_record(folder: Path, config: Any, head: Head) -> HeadRecord:
    if (stored := getattr(config, RECORD_KEY, None)) is not None:
        try:
            return TypeAdapter(HeadRecord).validate_python(stored)
        except ValidationError as error:
            raise UserError(f"{folder}: {RECORD_KEY} in config.json is damaged, or is a later version's") from error
    if not head.ours and not (folder / PROMPT_FORMAT_FILE).exists():  # With that file, it is an export of ours.
        return HeadRecord(_tokens_by_architecture("".join(config.architectures or ())))
    state = _run_state(folder)
    settings = state.get("settings", {})
    objective = str(settings.get("objective"))
    built_in = objective.rpartition(":")[2] if objective.startswith("verifier.objectives") else None
    tokens: Tokens = "last" if settings.get("train_bt_model") or built_in == "Pairwise" else "all"
    if settings.get("steps") and _learnt_step_labels(folder, state):
        tokens = "steps"
    regressed = head.is_critic and built_in not in ("Outcome", "Pairwise")
    return HeadRecord(tokens, "value" if regressed else "logit", settings.get("max_length"))


def _tokens_by_architecture(architecture: str) -> Tokens:
    if architecture.endswith(("ForSequenceClassification", "ForRewardModel", "ForCausalLM")):
        return "chat_end"
    return "step_token" if "ForProcessReward" in architecture else "all"


def _run_state(checkpoint: Path) -> dict[str, Any]:
    in_run = checkpoint in checkpoints(checkpoint.parent)
    return read_json(checkpoint / STATE_FILE) or {"settings": run_settings(checkpoint.parent) if in_run else {}}


def _learnt_step_labels(checkpoint: Path, state: dict[str, Any]) -> bool:
    """--steps also takes one label for a solution, which trains every token. The first data rules took no other.

    Only such a run has metrics by position. With no sign either way, a step's end is safe: both kinds train it.
    """
    first_rules = "fingerprints" in state and not state["fingerprints"].get("data rules")
    return not first_rules and not any(name.startswith("val/pos/") for name in validation_of(checkpoint))
