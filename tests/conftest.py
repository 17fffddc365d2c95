import gc
import importlib.util
import os
import sys
import tempfile

gc.disable()  # until the imports are done: it would only go through their objects, again and again
_home = tempfile.TemporaryDirectory(prefix="verifier-tests-")
os.environ |= {
    "HF_HOME": _home.name,
    "HF_DATASETS_CACHE": f"{_home.name}/datasets",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "COLUMNS": "120",
}

import pytest  # noqa: E402
import torch  # noqa: E402

from tests import launch, makers, stand_in  # noqa: E402
from verifier.runtime import hardware  # noqa: E402
from verifier.runtime.console import start_logging  # noqa: E402

stand_in.install_if_wanted()


def pytest_collection_modifyitems(items):
    for item in items:
        if mark := item.get_closest_marker("gpu"):
            kind = "stand-in" if stand_in.wanted() else "real"
            if not hardware.gpu_count() or mark.kwargs.get("only", kind) != kind:
                item.add_marker(pytest.mark.skip(reason=f"needs a {mark.kwargs.get('only', 'real or stand-in')} GPU"))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_marked(request, monkeypatch):
    start_logging(first_rank=True, debug=False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def forked_graders(monkeypatch):
    """A spawned worker takes a second to import math-verify, and a forked one has it already."""
    from verifier.grading import grader_pool

    workers = grader_pool.Workers
    monkeypatch.setattr(grader_pool, "Workers", lambda timeout, warm_up, fork: workers(timeout, warm_up, fork=True))


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    """A tiny random Qwen2 with a byte-level tokenizer."""
    return makers.save_lm(tmp_path_factory.mktemp("lm"))


@pytest.fixture(scope="session")
def value_model(tmp_path_factory):
    """A tiny value model, written as the paper's code writes one, with a tokenizer beside it."""
    folder = tmp_path_factory.mktemp("value_model")
    makers.PaperModel.random().save_pretrained(folder)
    makers.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tokens_file(tmp_path_factory):
    return makers.write_jsonl(tmp_path_factory.mktemp("data") / "tokens.jsonl", makers.token_rows(seed=0, problems=20))


@pytest.fixture(scope="session")
def server(value_model):
    """The URL of a real `verifier serve`, with small limits."""
    job, url = launch.serve(
        model_path=value_model, max_length=300, max_body_mib=1, max_items=40, max_request_tokens=3000
    )
    yield url
    job.kill()


@pytest.fixture
def bare_import(monkeypatch):
    """Imports a module without running its packages' __init__, which pull in GPU libraries."""

    def load(name):
        parts = name.split(".")
        for package in (".".join(parts[:i]) for i in range(1, len(parts)) if ".".join(parts[:i]) not in sys.modules):
            monkeypatch.setitem(
                sys.modules, package, importlib.util.module_from_spec(importlib.util.find_spec(package))
            )
        return importlib.import_module(name)

    return load
