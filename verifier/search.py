"""`verifier search`, or `torchrun -m verifier.search`."""

from verifier.cli import run_command
from verifier.generation.config import SearchConfig


def main(args: list[str] | None = None) -> None:
    run_command("search", SearchConfig, search, args)


def search(config: SearchConfig) -> None:
    from verifier.generation import search_job
    from verifier.runtime.ranks import join_ranks

    with join_ranks() as ranks:
        search_job.search(config, ranks)


if __name__ == "__main__":
    main()
