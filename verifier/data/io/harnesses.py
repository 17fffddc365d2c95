"""What agent harnesses leave on disk, as a row for each trial: Harbor's folders and tau2-bench's one object."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verifier.data.columns import Columns
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError

RESULT_FILE = "result.json"
_TRAJECTORY_KEYS = {
    *("schema_version", "session_id", "trajectory_id", "agent", "steps", "notes", "final_metrics", "extra"),
    *("continued_trajectory_ref", "subagent_trajectories"),
}


def trials_in(row: Any, path: Path, columns: Columns) -> Iterator[Any]:
    """The rows that one object of a file stands for. Most stand for themselves."""
    if isinstance(row, dict) and _is_list_with(row.get("simulations"), "messages"):
        environment = (row.get("info") or {}).get("environment_info") or {}
        for trial in row["simulations"]:
            reward, task = (trial.get("reward_info") or {}).get("reward"), trial.get("task_id")
            added = {"trial_of": f"{environment.get('domain_name')} {task}", "system": environment.get("policy")}
            speakers = [message.get("role") for message in trial["messages"] or () if isinstance(message, dict)]
            if _has_acted("assistant" in speakers[1:], f"{path}, simulation {trial.get('id')}"):
                yield added | trial | {"reward": reward, "label": reward}
    elif is_trajectory(row):
        beside = {name: cell for name, cell in row.items() if name not in _TRAJECTORY_KEYS}
        trajectory = _continued({name: cell for name, cell in row.items() if name in _TRAJECTORY_KEYS}, path)
        outcome = _outcome(result_above(path))
        if not outcome or _has_acted(any(step.get("source") == "agent" for step in trajectory["steps"]), str(path)):
            yield outcome | beside | {(columns.messages_key or "messages").split(",")[0]: trajectory}
    else:
        yield row


def _has_acted(acted: bool, trial: str) -> bool:
    if not acted:
        warn_once(f"{trial}: the trial ended before the agent's first reply, and is not read")
    return acted


def is_trajectory(value: Any) -> bool:
    """An ATIF object."""
    steps: Any = value.get("steps") if isinstance(value, dict) else None
    return _is_list_with(steps, "source") and steps[0]["source"] in ("system", "user", "agent")


def result_above(path: Path) -> Path | None:
    """The result of the Harbor trial that `path` lies in."""
    for folder in path.absolute().parents[:3] if path.suffix == ".json" else ():
        if (result := folder / RESULT_FILE).is_file() and _is_trial_result(result):
            return result
    return None


def trajectories_of(trial: Path) -> list[Path]:
    """The agent's own. Beside it stand settings, logs, and the trajectories of its sub-agents."""
    files = [path for depth in ("*", "*/*", "*/*/*") for path in sorted(trial.glob(f"{depth}.json"))]
    named = [path for path in files if path.name == "trajectory.json"]
    return named[:1] or [path for path in files if is_trajectory(_load(path, lenient=True))]


def trial_folders(files: list[Path]) -> list[Path]:
    return [file.parent for file in files if file.name == RESULT_FILE and _is_trial_result(file)]


def _is_trial_result(path: Path) -> bool:
    """A job has a result.json too, with its totals."""
    result = _load(path, lenient=True)
    return (
        isinstance(result, dict) and "task_name" in result and bool(result.keys() & {"trial_name", "verifier_result"})
    )


def _outcome(path: Path | None) -> dict[str, Any]:
    """A trial that crashed has no reward, and so a null label. With several rewards, the user names one."""
    if not path:
        return {}
    result = _load(path)
    rewards = (result.get("verifier_result") or {}).get("rewards") or {"reward": None}
    kept = {name: result.get(name) for name in ("trial_name", "task_name", "verifier_result")}
    only = [rewards["reward"]] if "reward" in rewards else list(rewards.values())
    return kept | {"trial_of": result["task_name"]} | rewards | ({"label": only[0]} if len(only) == 1 else {})


def _continued(trajectory: dict[str, Any], path: Path) -> dict[str, Any]:
    """An agent whose context was summarised goes on in another file, and the ending is there."""
    seen = {path.name}
    while name := trajectory.pop("continued_trajectory_ref", None):
        name = Path(str(name)).name
        if name in seen or not is_trajectory(rest := _load(path.with_name(name))):
            raise UserError(f"the trajectory goes on in {name}, which is not a further ATIF file beside it")
        seen.add(name)
        trajectory["steps"] += rest["steps"]
        trajectory["continued_trajectory_ref"] = rest.get("continued_trajectory_ref")
    return trajectory


def _load(path: Path, lenient: bool = False) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if lenient:
            return None
        raise UserError(f"cannot read {path}: {error}") from error


def _is_list_with(value: Any, key: str) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and key in x for x in value)
