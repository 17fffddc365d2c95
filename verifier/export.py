"""`verifier export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verifier.cli import run_command
from verifier.runtime.console import log
from verifier.runtime.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Copy a value model, with no optimiser state, into a layout that other tools load."""

    model_path: str
    """A model folder, a hub name, or a run folder (its best checkpoint, else its newest)."""
    output_dir: Path
    """A new or empty folder."""
    to: Literal["transformers", "reward-model"]
    """transformers: for AutoModelForTokenClassification. reward-model: for vLLM and SGLang."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the weights that are written."""


def main(args: list[str] | None = None) -> None:
    run_command("export", ExportConfig, _export, args)


def _export(config: ExportConfig) -> None:
    from verifier.data.io.outputs import check_folder

    check_folder(config.output_dir, "export", ["*"])

    import torch

    from verifier.data.render.prompt_format import PromptFormat
    from verifier.models.io import export
    from verifier.models.io.folders import find_model, hold_checkpoint
    from verifier.models.io.storage import load_model
    from verifier.models.io.trained_prompts import read_trained_prompts, write_trained_prompts
    from verifier.training.model_folder import export_card, save_new_folder

    with hold_checkpoint(config.model_path) as held:
        model, prompt_format = load_model(source := find_model(held)), PromptFormat.load(source)
        trained = read_trained_prompts(source)
    if not model.head_design.ours:
        raise UserError(f"{source} is in another tool's layout already")
    if model.record.reference_key:
        raise UserError(f"{source} reads a reference, which other tools would leave out: use verifier serve")

    def write(folder: Path) -> None:
        convert = export.to_transformers if config.to == "transformers" else export.to_reward_model
        loading = convert(folder, model, torch.bfloat16 if config.precision == "bf16" else torch.float32)
        (folder / "README.md").write_text(export_card(prompt_format, loading), encoding="utf-8")
        if prompt_format:
            prompt_format.save(folder)
        if trained:
            write_trained_prompts(folder, trained)
        log.info(loading)

    save_new_folder(config.output_dir, write)
    log.info("Wrote %s", config.output_dir)


if __name__ == "__main__":
    main()
