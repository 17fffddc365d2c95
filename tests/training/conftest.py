import re

import pytest

from tests import launch


@pytest.fixture
def settings(lm, tokens_file, tmp_path):
    """A short run's flags."""
    return {
        "model_path": lm,
        "data_path": tokens_file,
        "output_dir": tmp_path / "run",
        "num_steps": 6,
        "total_batch_size": 10,
        "max_lr": 1e-3,
        "last_token_weight": 0,  # The oracles compute the paper's loss.
        "balance_labels": False,
        "eval_size": 7,
        "eval_every": 2,
        "save_every": 2,
    }


@pytest.fixture
def train(settings):
    """Runs the command with some flags changed, in this process or on forked ranks, and returns the run folder."""

    def run(ranks=1, **changes):
        if ranks == 1:
            launch.command("train", **settings | changes)
        else:
            launch.Forked(ranks, launch.command, "train", **settings | changes).succeed()
        return (settings | changes)["output_dir"]

    return run


@pytest.fixture
def refused(train, capsys):
    """Runs the command, which must fail with one message, and returns that."""

    def run(status=2, **changes):
        with pytest.raises(SystemExit) as stop:
            train(**changes)
        message = capsys.readouterr().err
        assert (stop.value.code, len(re.findall("^error: |Error parsing", message, re.M))) == (status, 1), message
        return message

    return run
