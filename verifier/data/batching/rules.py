"""How a run reads its data. `data/legacy/` has the earlier rules, for the runs that began under them."""

from dataclasses import replace

from verifier.data.columns import Columns
from verifier.data.io.readers import Row
from verifier.data.render.prompt_format import PromptFormat
from verifier.data.rows.layouts import Group, read_group, read_labelled


class DataRules:
    version: str | None = "3"
    """A run stores it. Raise it when a row that was read before gives other ids, labels or problems."""
    reads_masks = True
    merges_id_rows = True
    """Rows of ids that are of one problem count as one."""
    checks_label_scale = True

    def read(self, row: Row, columns: Columns) -> Group:
        """The row's roll-outs, with their labels."""
        group = read_group(row, columns)
        if "trial_of" in row and "label" in row and row["label"] is None:  # The trial crashed before it was judged.
            return replace(group, transcripts=[])
        return replace(group, transcripts=read_labelled(row, group, columns))

    def rendering(self, prompt_format: PromptFormat) -> PromptFormat:
        return prompt_format
