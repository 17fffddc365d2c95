"""`verifier select`."""

from verifier.cli import run_command
from verifier.evaluation.select_config import SelectConfig


def main(args: list[str] | None = None) -> None:
    run_command("select", SelectConfig, _select, args)


def _select(config: SelectConfig) -> None:
    from verifier.data.io.outputs import OutputFile
    from verifier.data.io.sources import open_source
    from verifier.data.io.writers import check_rows_output
    from verifier.evaluation.pick_rows import write_picks
    from verifier.evaluation.picks import choose_picks
    from verifier.runtime.files import claim

    source, path = open_source(config.data_path), config.output_path
    output = OutputFile(path, "select", ["prompt", "value", "chosen" if config.pairs else "completion"])
    check_rows_output(output, config.data_path)
    decode = None
    if config.tokenizer_path:
        from verifier.models.io.formats import require_format

        decode = require_format(config.tokenizer_path).decode
    with claim(path.parent, f".{path.name}.lock"):
        write_picks(choose_picks(source, config, decode), source, config, decode, output)


if __name__ == "__main__":
    main()
