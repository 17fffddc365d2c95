"""Harbor's jobs: a folder for each trial, with its result and its ATIF trajectory, or one for each step of its task."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from verifier.data.limits import MAX_ROW
from verifier.runtime.console import warn_once
from verifier.runtime.errors import UserError

_RESULT_FILE = "result.json"
_TRAJECTORY_KEYS = {
    *("schema_version", "session_id", "trajectory_id", "agent", "steps", "notes", "final_metrics", "extra"),
    *("continued_trajectory_ref", "subagent_trajectories"),
}


def matches(found: dict[str, Any]) -> bool:
    return _is_trajectory(found) or (_is_result(found) and bool(found.get("step_results")))


def trials(found: dict[str, Any], path: Path) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """Of a trajectory, or of the result of a trial whose task has several steps."""
    if _is_trajectory(found):
        result = _result_above(path)
        row = _outcome(_load(result)) if result else {}
        row |= {name: cell for name, cell in found.items() if name not in _TRAJECTORY_KEYS}
        trajectory = _continued({name: cell for name, cell in found.items() if name in _TRAJECTORY_KEYS}, path)
    else:
        result, row, trajectory = path, _outcome(found), {"steps": []}
        for file in _trajectories_of_steps(path.parent, found):
            earlier, trajectory = trajectory["steps"], _continued(_load(file), file)
            if list(map(_said, trajectory["steps"][: len(earlier)])) != list(map(_said, earlier)):
                trajectory["steps"][:0] = earlier  # An agent that resumed its session has logged them again.
    has_acted = any(step["source"] == "agent" for step in trajectory["steps"])
    yield str(path), row, trajectory if has_acted or not result else None


def trial_files(folder: Path, files: list[Path]) -> list[Path]:
    """The file that stands for each trial, if `files` are a job's. All else in it is its settings and its logs."""
    by_trial = {x.parent: _files_of(x) for x in files if x.name == _RESULT_FILE and _is_result(_peek(x))}
    if not by_trial:
        return []
    if not any(by_trial.values()):
        raise UserError(f"{folder} holds {len(by_trial)} Harbor trials, and none has an ATIF trajectory")
    if lacking := [trial for trial, found in by_trial.items() if not found]:
        warn_once(f"{folder}: {len(lacking)} trials have no ATIF trajectory and are not read, such as {lacking[0]}")
    outside = (file for file in files if by_trial.keys().isdisjoint(file.parents))
    if others := [file for file in outside if file.suffix not in (".json", ".log", ".txt", ".md", "")]:
        warn_once(f"{folder} holds Harbor trials, so its {len(others)} other files are not read, such as {others[0]}")
    return [file for found in by_trial.values() for file in found]


def files_behind(path: Path) -> list[Path]:
    """The other files that a trial's row is read from."""
    if path.name == _RESULT_FILE and _is_result(result := _peek(path)):
        return _trajectories_of_steps(path.parent, result)
    return [above] if (above := _result_above(path)) else []


def _files_of(result: Path) -> list[Path]:
    return [result] if _trajectories_of_steps(result.parent, _load(result)) else _trajectories_in(result.parent)


def _trajectories_of_steps(trial: Path, result: dict[str, Any]) -> list[Path]:
    """In the order in which the steps ran."""
    names = (Path(str(step.get("step_name"))).name for step in result.get("step_results") or ())
    return [file for name in names for file in _trajectories_in(trial / "steps" / name)[:1]]


def _trajectories_in(folder: Path) -> list[Path]:
    """The agent's. Beside it stand settings, logs, and the trajectories of its sub-agents."""
    files = [path for depth in ("*", "*/*", "*/*/*") for path in sorted(folder.glob(f"{depth}.json"))]
    named = [path for path in files if path.name == "trajectory.json"]
    return named[:1] or [path for path in files if _is_trajectory(_peek(path))]


def _result_above(path: Path) -> Path | None:
    results = (folder / _RESULT_FILE for folder in path.absolute().parents[:3] if path.suffix == ".json")
    return next((result for result in results if _is_result(_peek(result))), None)


def _outcome(result: dict[str, Any]) -> dict[str, Any]:
    """A trial that crashed has no valid reward, and so a null label. With several rewards, the user names one."""
    rewards = (result.get("verifier_result") or {}).get("rewards") or {"reward": None}
    if result.get("reward_valid") is False:
        rewards = dict.fromkeys(rewards)
    kept = {name: result.get(name) for name in ("trial_name", "task_name", "verifier_result")}
    only = [rewards["reward"]] if "reward" in rewards else list(rewards.values())
    return kept | {"trial_of": result["task_name"]} | rewards | ({"label": only[0]} if len(only) == 1 else {})


def _continued(trajectory: Any, path: Path) -> dict[str, Any]:
    """An agent whose context was summarised goes on in another file, and the ending is there."""
    if not _is_trajectory(trajectory):
        raise UserError(f"{path} is not an ATIF trajectory")
    seen = {path.name}
    while name := trajectory.pop("continued_trajectory_ref", None):
        name = Path(str(name)).name
        if name in seen or not _is_trajectory(rest := _load(path.with_name(name))):
            raise UserError(f"the trajectory goes on in {name}, which is not a further ATIF file beside it")
        seen.add(name)
        trajectory["steps"] += rest["steps"]
        trajectory["continued_trajectory_ref"] = rest.get("continued_trajectory_ref")
    return trajectory


def _said(step: dict[str, Any]) -> tuple[Any, Any]:
    return step["source"], step.get("message")


def _is_trajectory(value: Any) -> bool:
    steps = value.get("steps") if isinstance(value, dict) else None
    has_sources = isinstance(steps, list) and all(isinstance(step, dict) and "source" in step for step in steps)
    return bool(steps and has_sources and steps[0]["source"] in ("system", "user", "agent"))


def _is_result(value: Any) -> bool:
    """A trial's. A job has a result.json too, with its totals."""
    return isinstance(value, dict) and "task_name" in value and bool(value.keys() & {"trial_name", "verifier_result"})


def _peek(path: Path) -> Any:
    with suppress(UserError):
        return _load(path)


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_ROW:
            raise ValueError(f"it is over the limit of {MAX_ROW:,} bytes")
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
