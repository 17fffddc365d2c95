"""`verifier train`, or `torchrun -m verifier.train`."""

from verifier.cli import run_command
from verifier.models.io.folders import checkpoints
from verifier.training.config import TrainConfig
from verifier.training.config_file import given_flags, with_config_file


def main(args: list[str] | None = None) -> None:
    given: set[str] = set()

    def expand(args: list[str]) -> list[str]:
        args = with_config_file(args, TrainConfig().flat)
        given.update(given_flags(args))
        return args

    run_command("train", TrainConfig, lambda config: _train(config.changed(given=frozenset(given))), args, expand)


def _train(config: TrainConfig) -> None:
    from verifier.data.rows.preflight import preflight

    if not checkpoints(config.run_folder):
        preflight(config.data_path, config.columns)
    # These load torch, which --help should not wait for.
    from verifier.training.dry_run import dry_run
    from verifier.training.loop import train

    (dry_run if config.dry_run else train)(config)


if __name__ == "__main__":
    main()
