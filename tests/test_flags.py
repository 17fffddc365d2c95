"""The rules that a flag's marks state hold in every command."""

from pathlib import Path

import pytest

from verifier.evaluate import EvaluateConfig
from verifier.evaluation.select_config import SelectConfig
from verifier.generation.config import CollectConfig, SearchConfig
from verifier.serving.config import ServeConfig
from verifier.training.config import TrainConfig

FILES = {"data_path": "in.jsonl", "output_path": Path("out.jsonl")}
COLLECT = CollectConfig(policy="policy", **FILES)
SEARCH = SearchConfig(policy="policy", model_path="model", **FILES)
SERVE = ServeConfig(model_path="model")


@pytest.mark.parametrize(
    ("config", "name", "allowed", "refused", "rule"),
    [
        (COLLECT, "top_p", 1, 0, "above 0 and at most 1"),
        (COLLECT, "temperature", 0, float("inf"), "a finite number"),
        (SEARCH, "stop_below", 1, 1.01, "at least 0 and at most 1"),
        (SERVE, "max_items", 1, 0, "at least 1"),
        (SERVE, "overlong", "skip", "cut", "one of refuse, truncate, skip"),
        (SelectConfig(**FILES), "min_value", -3, float("nan"), "a finite number"),
        (EvaluateConfig(data_path="in", output_dir=Path("out"), steps=True), "step_threshold", 0, -1, "at least 0"),
        (TrainConfig(), "beta1", 0, 1, "at least 0 and below 1"),
        (TrainConfig(), "max_lr", 1e-4, "1e-4", "a finite number"),
        (TrainConfig(), "grad_norm_clip", -1, None, "a finite number"),
    ],
)
def test_a_value_past_a_flags_bounds_is_refused_by_name(config, name, allowed, refused, rule):
    assert config.changed(**{name: allowed}).flat[name] == allowed
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} (must be|is) {rule}"):
        config.changed(**{name: refused})


def test_a_job_keeps_its_work_unless_a_flag_that_shapes_results_changes():
    free = {"concurrency": 2, "max_problems": 3, "request_timeout": 4.0, "policy": "http://moved:8000"}
    assert COLLECT.changed(**free, drop_all_failed=True).identity == COLLECT.identity
    for name, value in {"temperature": 1.0, "seed": 1, "max_new_tokens": 9, "num_roll_outs": 2}.items():
        assert COLLECT.changed(**{name: value}).identity != COLLECT.identity
