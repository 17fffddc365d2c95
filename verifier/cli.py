"""What every command shares: `verifier NAME` dispatch, flag parsing, and how failures reach the user."""

import ctypes
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from verifier.runtime.console import log, printable, start_logging
from verifier.runtime.errors import RunError, UserError

Config = TypeVar("Config")

COMMANDS = {
    "train": "Train a value model on labelled roll-outs.",
    "score": "Add each roll-out's value to a file of roll-outs.",
    "evaluate": "Show whether a value model picks correct answers, in a table and a report.",
    "select": "Write each problem's best roll-out, or pairs, for TRL's SFT and DPO trainers.",
    "collect": "Make training data for your own policy and problems.",
    "search": "Solve problems by beam search, guided by a value model.",
    "serve": "Serve a value model over HTTP, as the reward in RL.",
    "export": "Copy a value model into a layout that transformers, vLLM or SGLang loads.",
    "demo": "Make a tiny policy, train a value model for it and show the result, offline.",
}


def main() -> None:
    name, *args = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        importlib.import_module(f"verifier.{name}").main(args)
        return
    usage = "usage: verifier COMMAND [--help] [FLAGS]\n\n" + "\n".join(f"  {c:10}{t}" for c, t in COMMANDS.items())
    if name not in ("-h", "--help"):
        print(f"error: there is no command {name!r}\n{usage}", file=sys.stderr)
        sys.exit(2)
    print(usage)


def run_command(
    name: str,
    schema: type[Config],
    work: Callable[[Config], object],
    args: list[str] | None,
    expand: Callable[[list[str]], list[str]] = list,
) -> None:
    """Parse `args` into `schema` and hand the result to `work`. `expand` may rewrite them first."""
    import tyro

    _stop_with_torchrun()
    first_rank = os.environ.get("RANK", "0") == "0"
    args = sys.argv[1:] if args is None else args
    try:
        args = expand(args)
        config = tyro.cli(
            schema, args=args, prog=f"verifier {name}", console_outputs=first_rank, config=(tyro.conf.OmitArgPrefixes,)
        )
        start_logging(first_rank, debug=getattr(config, "debug", False))
        _warn_of_repeats(args)
        work(config)
    except (UserError, RunError, OSError) as error:
        if not first_rank:
            time.sleep(10)  # Rank 0 usually has the same news, and once it has told it torchrun ends this process.
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _warn_of_repeats(args: list[str]) -> None:
    """The last one wins, which lets a script's flags be overridden, but is a surprise to whoever meant both."""
    names = [word.partition("=")[0].replace("_", "-") for word in args if word.startswith("--")]
    for name in dict.fromkeys(name for name in names if names.count(name) > 1):
        advice = " For several, put commas between them: a.jsonl,b.jsonl" if name.endswith("data-path") else ""
        log.warning("%s is given more than once, and only the last counts.%s", name, advice)


def _stop_with_torchrun() -> None:
    """torchrun detaches its workers, so killing it would leave them running. This way they save and exit."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGTERM)
