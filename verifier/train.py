"""`verifier train`, or `torchrun -m verifier.train`."""

from verifier.cli import run_command
from verifier.training.config import TrainConfig


def main(args: list[str] | None = None) -> None:
    run_command("train", TrainConfig, _train, args)


def _train(config: TrainConfig) -> None:
    from verifier.training.loop import train  # Loads torch, which --help should not wait for.

    train(config)


if __name__ == "__main__":
    main()
