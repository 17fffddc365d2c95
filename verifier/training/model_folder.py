"""A trained model's folder: its weights, its tokenizer and its card."""

import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import ModelCardData
from torch import Tensor

from verifier.data.io.outputs import has_marks
from verifier.data.render.prompt_format import PromptFormat
from verifier.models.io.export import how_to_read
from verifier.models.io.saving import save_model, with_guards
from verifier.models.value_model import ValueModel
from verifier.objectives import Objective
from verifier.runtime.errors import RunError, UserError
from verifier.runtime.files import publish, sync
from verifier.training.config import TrainConfig, TrainerConfig

_CARD = """---
{metadata}
---

# A token-level value model

At each token of a model's reasoning, it says how likely that reasoning is to end correct. It was trained with
`verifier`, by the method of [Value-Guided Search for Efficient Chain-of-Thought
Reasoning](https://arxiv.org/abs/2505.17373). `validation.json`, if it is here, holds its validation metrics.

{facts}

{loading}
"""
_LOADING = {
    "mlp": "Load it with `verifier.Scorer.from_pretrained`. transformers' Auto classes for classifiers refuse it, as "
    "they lack its head. `verifier export` makes a copy that they load.",
    "linear": "Load it with `verifier.Scorer.from_pretrained`, with `AutoModelForTokenClassification`, or as PPO's "
    "critic. Do not load it as a language model.",
}


def model_card(model: ValueModel, config: TrainerConfig, objective: Objective, step: int) -> str:
    facts = {
        "backbone": _public_name(config.model_path),
        "objective": type(objective).__name__,
        "labels": config.model.num_labels,
        "step": step,
        "longest sequence": config.text.max_length,
    }
    if key := model.record.reference_key:
        facts["reference, which each roll-out needs"] = key
    if isinstance(config, TrainConfig):
        data = config.saving.dataset_name or _public_name(config.data_path)
        facts |= {"run": config.saving.run_name, "data": data, "step": f"{step} of {config.optimizer.num_steps}"}
    lines = "\n".join(f"    {name}: {' '.join(str(fact).split())}" for name, fact in facts.items())  # as code
    metadata = ModelCardData(library_name="verifier", tags=["value-model", "reward-model"]).to_yaml()
    return _CARD.format(
        metadata=metadata, facts=lines, loading=f"{_LOADING[model.head_design.kind]} {how_to_read(model)}"
    )


def export_card(prompt_format: PromptFormat | None, loading: str) -> str:
    """Other tools do not read prompt_format.json, so the card says what their input must have."""
    record = prompt_format.record if prompt_format else {}
    wanted = [
        name for name in ("system_prompt", "prompt_suffix", "chat_template_kwargs", "end_of_turn") if record.get(name)
    ]
    facts = "Render the prompt with the chat template, and add the reply and, if it has ended, the end-of-turn token.\n"
    facts += "".join(f"\n    {name}: {record[name]!r}" for name in wanted)
    metadata = ModelCardData(tags=["value-model", "reward-model"]).to_yaml()
    return _CARD.format(metadata=metadata, facts=facts, loading=loading)


def write_model_folder(
    folder: Path, model: ValueModel, weights: dict[str, Tensor], prompt_format: PromptFormat | None, card: str
) -> None:
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise RunError("the weights are non-finite, so they are not saved. Lower --max-lr.")
    save_model(folder, model, with_guards(model, weights))
    (folder / "README.md").write_text(card, encoding="utf-8")
    if prompt_format:
        prompt_format.save(folder)


def save_new_folder(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` fills a draft. Files that are there already are replaced only if they are all an earlier save's."""
    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        write(draft)
        names = {path.name for path in draft.iterdir()}
        if folder.exists() and any(folder.iterdir()):
            present = {path.name for path in folder.glob("[!.]*")}  # Hidden files, such as .DS_Store, stay.
            if present and not (present == names and has_marks(folder / "README.md", ["library_name: verifier"])):
                raise UserError(f"{folder} holds other files than an earlier save's: give a new folder")
            for name in sorted(names, key=lambda name: name.endswith(".safetensors")):
                publish(draft / name, folder / name)
        else:
            for name in names:
                sync(draft / name)
            publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _public_name(name: str) -> str:
    """A hub name as it is, and of a path only its end."""
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.#-]+", name) and not Path(name).exists()
    return name if on_hub else ", ".join(Path(part).name for part in name.split(","))
