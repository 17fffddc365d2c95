"""What may differ between a run and its resumption. A difference is refused or logged, never ignored."""

from typing import Any

from verifier.data.rows.problems import DATA_RULES
from verifier.runtime.console import log
from verifier.runtime.errors import UserError, flag
from verifier.runtime.flags import FIXED, FORGOTTEN, Decides, as_flags
from verifier.training.config import TrainConfig
from verifier.training.config_file import LENGTH_FLAGS
from verifier.training.run.checkpoints import RunState

_FINGERPRINTS = ("model", "model's content", "prompt format", "training data", "validation data")


def with_stored_settings(config: TrainConfig, saved: RunState) -> TrainConfig:
    """What is not given stays as the run had it, so that no new default changes a run that has begun."""
    skipped = {*config.given, *config.marked(FORGOTTEN), *(LENGTH_FLAGS if config.given & LENGTH_FLAGS else ())}
    settings, current = config.settings, config.flat
    stored = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in with_later_flags(saved.settings).items()
        if name in settings and name not in skipped
    }
    if kept := as_flags({name: value for name, value in stored.items() if value != current[name]}):
        log.info("Kept from the run in %s: %s", config.run_folder, kept)
    return config.changed(**stored, given=config.given | stored.keys())


def with_later_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """A run that is older than a flag ran as its default does."""
    return TrainConfig.of(head="mlp").settings | settings


def problem_rules_of(saved: RunState) -> int:
    """The data rules that the run began under. It keeps their problems, and so its validation set."""
    rules = int(saved.fingerprints.get("data rules") or 1)
    if rules > DATA_RULES:
        raise UserError(f"the run reads its data by the rules of version {rules}: upgrade verifier to resume it")
    return int(saved.fingerprints.get("problem rules") or rules)


def check_changes(saved: RunState, config: TrainConfig, fingerprints: dict[str, str | None]) -> None:
    """A fingerprint of None, on either side, stands for something that is not in use."""
    earlier, settings = with_later_flags(saved.settings), config.settings
    changes = {
        name: f"{flag(name)} was {earlier[name]} and is now {value}"
        for name, value in settings.items()
        if name in earlier and earlier[name] != value
    }
    refused = [changes[name] for name in config.marked(FIXED) if name in changes]
    older, reread = saved.fingerprints.get("data rules") != str(DATA_RULES), False
    for what in _FINGERPRINTS:
        causes = config.marked(Decides(what.removesuffix("'s content")))
        before, now = saved.fingerprints.get(what), fingerprints.get(what)
        if before and now and before != now and not refused:
            reasons = [changes[name] for name in causes if name in changes]
            if what == "training data" and (saved.settings["eval_every"] > 0) != (settings["eval_every"] > 0):
                reasons.append(changes["eval_every"] + ", which decides whether problems are held out")
            # An older run may need --metadata-keys to be read at all.
            if older and "data" in what and not set(reasons) - {changes.get("metadata_keys")}:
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
