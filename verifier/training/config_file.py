"""`--config FILE`. Its entries become flags, so that both are parsed and checked alike."""

import json
from pathlib import Path
from typing import Any

import yaml

from verifier.data.rows.messages import as_template_kwargs
from verifier.runtime.errors import UserError, flag, located
from verifier.training.config import FROM_DATA, TrainConfig

LENGTH_FLAGS = {"num_steps", "num_epochs"}  # two ways to say one thing
_NOT_FLAGS = {"data_fingerprint"}  # in a run's config.json


def with_config_file(args: list[str], defaults: dict[str, Any]) -> list[str]:
    """`args`, after the flags of their --config file that they do not give themselves."""
    given = given_flags(args)
    if given.keys() >= LENGTH_FLAGS:
        raise UserError("--num-steps and --num-epochs each set the run's length: give one")
    place = given.get("config", len(args))
    words = [part for word in args[place : place + 1] for part in word.split("=", 1)] + args[place + 1 :]
    if len(words) < 2:
        return args
    path = Path(words[1]).expanduser()
    entries = _read(path)
    if all(entries.get(name) is not None for name in LENGTH_FLAGS) and not entries.keys() & _NOT_FLAGS:
        raise UserError(f"{path}: num_steps and num_epochs each set the run's length: give one")
    if entries.keys() & _NOT_FLAGS:  # A run that is older than a flag ran with its default, whatever the data.
        entries = {name: defaults[name] for name in TrainConfig().marked(FROM_DATA)} | entries
    skipped = given.keys() | _NOT_FLAGS | (LENGTH_FLAGS if given.keys() & LENGTH_FLAGS else set())
    flags = []
    for name, value in entries.items():
        if name not in defaults.keys() - {"config", "given"} | _NOT_FLAGS:
            raise UserError(f"{path}: {name!r} is not a flag of verifier train")
        if name not in skipped:
            with located(str(path)):
                flags += _words(name, value, defaults[name])
    return flags + args


def given_flags(args: list[str]) -> dict[str, int]:
    """Each flag's name, and its place."""
    return {_field(word.partition("=")[0]): place for place, word in enumerate(args) if word.startswith("--")}


def _field(name: str) -> str:
    return name.lstrip("-").replace("-", "_").removeprefix("no_")


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        entries = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, _Loader)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"cannot read --config {path}: {error}") from error
    if not isinstance(entries, dict):
        raise UserError(f"{path} must map flags to their values, as in `max_lr: 1e-4`")
    return {str(name).strip().lstrip("-").lower().replace("-", "_"): value for name, value in entries.items()}


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where PyYAML would keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        names = [_field(str(key.value)) for key, _ in node.value]
        if twice := [name for name in set(names) if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        return super().construct_mapping(node, deep)


def _words(name: str, value: Any, default: Any) -> list[str]:
    if name == "chat_template_kwargs" and isinstance(value, dict):
        value = json.dumps(as_template_kwargs(value))
    items = value if isinstance(value, list) else [value]
    if value is None or not items:
        return []
    if isinstance(default, bool) != isinstance(value, bool) or any(isinstance(item, list | dict) for item in items):
        wanted = "true or false" if isinstance(default, bool) else "a number or text (quote words such as no)"
        raise UserError(f"{name} must be {wanted}")
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, items)] if len(items) > 1 else [f"{flag(name)}={items[0]}"]
