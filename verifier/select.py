"""`verifier select`."""

from verifier.cli import run_command
from verifier.evaluation.select_config import SelectConfig
from verifier.runtime.errors import UserError


def main(args: list[str] | None = None) -> None:
    run_command("select", SelectConfig, _select, args)


def _select(config: SelectConfig) -> None:
    from verifier.data.io.outputs import Output
    from verifier.data.io.sources import open_source
    from verifier.data.io.writers import check_rows_output
    from verifier.evaluation.pick_rows import write_picks
    from verifier.evaluation.picks import choose_picks
    from verifier.runtime.files import claim

    source, path = open_source(config.data_path), config.output_path
    output = Output(path, "select", ["prompt", "value", "chosen" if config.pairs else "completion"])
    check_rows_output(output, config.data_path)
    decode = None
    if config.tokenizer_path:
        from verifier.data.render.prompt_format import PromptFormat
        from verifier.models.io.folders import find_model

        if not (prompt_format := PromptFormat.load(find_model(config.tokenizer_path, weights=False))):
            raise UserError(f"{config.tokenizer_path} has no tokenizer")
        decode = prompt_format.decode
    lock = claim(path.parent, f".{path.name}.lock")
    try:
        write_picks(choose_picks(source, config, decode), source, config, decode, output)
    finally:
        lock.release()


if __name__ == "__main__":
    main()
