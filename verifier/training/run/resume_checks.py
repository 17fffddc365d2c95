"""What may differ between a run and its resumption. A difference is refused or logged, never ignored."""

from typing import Any

from verifier.data.rows.problems import DATA_RULES
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag
from verifier.training.config import TrainConfig
from verifier.training.run.checkpoints import RunState

FIXED_SETTINGS = (
    "seed",
    "total_batch_size",
    "data_weights",
    "small_group_size",
    "balance_labels",
    "max_length",
    "truncation",
    "head",
    "num_labels",
    "train_bt_model",
    "objective",
    "problem_key",
    "prompt_value",
    "lm_loss_weight",
    "keep_layers",
    "freeze_layers",
    "lora_rank",
    "use_dora",
)
"""With one of these changed, a step's number would stand for another batch, or the weights for another thing."""

_CAUSES = {
    "model": ("model_path",),
    "model's content": ("model_path",),
    "prompt format": ("tokenizer_path", "system_prompt", "prompt_suffix", "chat_template", "chat_template_kwargs"),
    "training data": (
        "data_path",
        "label_key",
        "prompt_key",
        "completion_key",
        "messages_key",
        "eval_size",
        "validation_data_path",
    ),
    "validation data": ("validation_data_path", "eval_size"),
}


def with_later_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """A run that is older than a flag ran as its default does."""
    return TrainConfig(head="mlp").settings | settings


def problem_rules_of(saved: RunState) -> int:
    """The data rules that the run began under. It keeps their problems, and so its validation set."""
    rules = int(saved.fingerprints.get("data rules") or 1)
    if rules > DATA_RULES:
        raise UserError(f"the run reads its data by the rules of version {rules}: upgrade verifier to resume it")
    return int(saved.fingerprints.get("problem rules") or rules)


def check_changes(saved: RunState, settings: dict[str, Any], fingerprints: dict[str, str | None]) -> None:
    """A fingerprint of None, on either side, stands for something that is not in use."""
    earlier = with_later_flags(saved.settings)
    changes = {
        name: f"{flag(name)} was {earlier[name]} and is now {value}"
        for name, value in settings.items()
        if name in earlier and earlier[name] != value
    }
    refused = [changes[name] for name in FIXED_SETTINGS if name in changes]
    older, reread = saved.fingerprints.get("data rules") != str(DATA_RULES), False
    for what, causes in _CAUSES.items():
        before, now = saved.fingerprints.get(what), fingerprints.get(what)
        if before and now and before != now and not refused:
            reasons = [changes[name] for name in causes if name in changes]
            if what == "training data" and (saved.settings["eval_every"] > 0) != (settings["eval_every"] > 0):
                reasons.append(changes["eval_every"] + ", which decides whether problems are held out")
            if older and "data" in what and not reasons:
                reread = True
                continue
            default = "its tokens or labels have changed" if "data" in what else "its files have changed"
            refused.append(f"the {what} differs ({'; '.join(reasons) or default})")
    if refused:
        raise UserError(
            f"cannot resume the run saved at step {saved.step}: {'; '.join(refused)}. "
            "Undo that, or start a new run with another --run-name or --output-dir."
        )
    if reread:
        log.warning(
            "an earlier release began this run, and its data now gives other token ids or labels, so its curves may "
            f"jump at step {saved.step}. Either this release reads the data better, or the data has changed."
        )
    for change in changes.values():
        log.info("Changed on resume: %s", change)
