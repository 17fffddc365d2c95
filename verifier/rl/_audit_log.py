"""What an audit tells its user: its metrics and its warnings."""

from collections.abc import Callable

from verifier.rl._audit_metrics import Verdict, present, window_metrics
from verifier.rl._audit_share import KEPT_VERDICTS
from verifier.runtime.errors import RunError

MIN_FOR_WARNINGS = 64
MAX_FAILURES_IN_A_ROW = 256


class AuditLog:
    def __init__(self, warn: Callable[[str], None], baseline: bool) -> None:
        """`baseline`: the values are a constant's, whose errors are no news."""
        self.mean_label = 0.5
        self._warn, self._baseline = warn, baseline
        self._latest: list[Verdict] = []
        self._present: dict[str, float] = {}
        self._judged = self._failures = self._failures_in_a_row = 0
        self._warned: set[str] = set()

    def metrics(self) -> dict[str, float]:
        return {"judged": self._judged, "failures": self._failures} | self._present

    def record(self, verdicts: list[Verdict], failures: int, any_verdict: bool) -> None:
        self._count_failures(failures, any_verdict)
        if not verdicts:
            return
        self._judged += len(verdicts)
        self._latest = (self._latest + verdicts)[-KEPT_VERDICTS:]
        self._present = window_metrics(present(self._latest, len(verdicts), self._judged))
        lasting = window_metrics(self._latest)  # Warnings need more evidence than a curve does.
        self.mean_label = (lasting["true_accuracy"] * len(self._latest) + 0.5) / (len(self._latest) + 1)
        if not self._baseline and len(self._latest) >= MIN_FOR_WARNINGS:
            self._warn_of_verifier(lasting)

    def explain_share(self, share: float, high: float, ratio: float) -> None:
        if self._is_news("share", share >= high, gone=share < 0.6 * high):
            self._warn(
                f"the audit's share has risen to {share:.0%} of the roll-outs, as the verifier's mean squared error is "
                f"{ratio:.2f} times the labels' variance. It falls with that error: train the verifier on this policy."
            )

    def _count_failures(self, count: int, any_verdict: bool) -> None:
        before = self._failures
        self._failures += count
        self._failures_in_a_row = 0 if any_verdict else self._failures_in_a_row + count
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise RunError(f"the judge has given no verdict on {self._failures_in_a_row} roll-outs in a row")
        if self._failures.bit_length() > before.bit_length():  # at 1, 2, 4, 8, ...
            self._warn(f"the judge has given no verdict on {self._failures} roll-outs, which count as wrong")

    def _warn_of_verifier(self, metrics: dict[str, float]) -> None:
        mean, low, high = (metrics[f"overestimate{end}"] for end in ("", "_low", "_high"))
        if self._is_news("overestimate", mean > max(0.05, high - low), gone=low <= 0):  # about four standard errors
            self._warn(
                f"the verifier overestimates the policy by {mean:.2f} (95% interval {low:.2f} to {high:.2f}): "
                "it is being fooled, or was trained on another policy. The audit keeps the reward unbiased."
            )
        if "mse_ratio" in metrics:
            ratio, low, high = (metrics[f"mse_ratio{end}"] for end in ("", "_low", "_high"))
            if self._is_news("mse_ratio", ratio >= 1, gone=high < 1):
                self._warn(
                    f"the verifier's mse_ratio is {ratio:.2f} (95% interval {low:.2f} to {high:.2f}) on the latest "
                    f"{len(self._latest)} verdicts. At 1 or more a constant does as well: train it on this policy."
                )

    def _is_news(self, topic: str, holds: bool, gone: bool) -> bool:
        """A warning is given once, and again only after its cause has gone."""
        is_news = holds and topic not in self._warned
        if holds:
            self._warned.add(topic)
        elif gone:
            self._warned.discard(topic)
        return is_news
