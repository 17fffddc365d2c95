"""`verifier collect`, or `torchrun -m verifier.collect`."""

from verifier.cli import run_command
from verifier.generation.config import CollectConfig


def main(args: list[str] | None = None) -> None:
    run_command("collect", CollectConfig, collect, args)


def collect(config: CollectConfig) -> None:
    from verifier.generation import collect_job
    from verifier.runtime.ranks import join_ranks

    with join_ranks() as ranks:
        collect_job.collect(config, ranks)


if __name__ == "__main__":
    main()
