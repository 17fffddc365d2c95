"""How earlier releases read their data. A run goes on under the rules that it began with, to keep its curve."""

from verifier.data.batching.rules import DataRules
from verifier.data.legacy.rules_1 import Rules1
from verifier.data.legacy.rules_2 import Rules2
from verifier.runtime.errors import UserError


def rules_of(version: str | None) -> DataRules:
    """The rules that a run has stored as `version`."""
    for rules in (Rules1, Rules2, DataRules):
        if rules.version == version:
            return rules()
    raise UserError(f"the run reads its data by the rules of version {version}: upgrade verifier to resume it")
