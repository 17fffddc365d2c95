"""The design of a head: ours, and other people's."""

from typing import Any, Literal, NamedTuple

from torch import nn


class Head(NamedTuple):
    labels: int
    kind: Literal["mlp", "linear"] = "mlp"
    """The paper's Linear, ReLU, Linear; or one Linear."""
    bias: bool = False
    ours: bool = True
    """Of a design that `train` makes, and so keeps."""

    @property
    def is_critic(self) -> bool:
        """It is saved as a stock token classifier, which PPO stacks load."""
        return self.kind == "linear" and self.ours

    def build(self, width: int) -> Any:
        module: nn.Module
        if self.kind == "mlp":
            module = nn.Sequential(
                nn.Linear(width, width, self.bias), nn.ReLU(), nn.Linear(width, self.labels, self.bias)
            )
        else:
            module = nn.Linear(width, self.labels, self.bias)
        for weight in module.parameters():
            nn.init.normal_(weight, std=0.02 if self.kind == "mlp" else 1 / width)  # A critic starts near 0.
        return module
