"""A summary in words and tables, for the terminal. The report opens with the same words."""

from typing import Any

from verifier.evaluation.summary import METHODS, groups_differ, with_interval
from verifier.runtime.console import log, show_table


def verdict_sentences(summary: dict[str, Any]) -> tuple[str, str]:
    """The finding, and the evidence for it."""
    within, intervals = summary["auroc_within"], summary["intervals"]
    if within is None:
        return (
            "No problem has roll-outs with different labels, so there is nothing to choose among.",
            "If rows with different prompts are one problem, name its column with --problem-key.",
        )
    by_length, (low, high) = summary["length"]["auroc_within"], intervals["gain_over_length"]
    if summary["verdict"] == "better":
        finding = "beats both a random pick and length"
    elif summary["verdict"] == "worse":
        finding = "does worse than a random pick"
    elif summary["includes_trained"]:
        finding = "cannot be judged on problems that it was trained on"
    elif intervals["auroc_within"][0] > 0.5:
        finding = "beats a random pick, but " + ("loses to length" if high < 0 else "is not shown to beat length")
    else:
        finding = "is not shown to beat a random pick"
    count = summary["n_problems_with_both_outcomes"]
    evidence = (
        f"Within {count:,} problem{'s' * (count > 1)} its AUROC is {with_interval(within, intervals['auroc_within'])}, "
        f"against 0.5 at random and {by_length:.3f} by length, "
        f"from which it differs by {within - by_length:+.3f} ({low:+.2f}, {high:+.2f})."
    )
    if (n := summary["headline_n"]) > 1:
        evidence += (
            f" Its best of {n} scores {summary['best_of_n'][n]:.3f}, "
            f"against {summary['random_pick_at_n'][n]:.3f} at random and {summary['best_by_length'][n]:.3f} by length."
        )
    if groups_differ(summary):
        every = summary["among_all"]
        low, high = every["intervals"]["gain_over_random"]
        evidence += (
            f" On all {summary['n_problems']:,} problems, with up to {max(summary['problems_at_n'])} roll-outs each, "
            f"its pick scores {every['best_of_n']:.3f}, against {summary['random_pick']:.3f} at random and "
            f"{every['best_by_length']:.3f} by length. Its gain over a random pick is "
            f"{every['gain_over_random']:+.3f} ({low:+.2f}, {high:+.2f})."
        )
    return f"This verifier {finding}.", evidence


def mse_ratio_warning(summary: dict[str, Any]) -> str | None:
    if (ratio := summary["mse_ratio"]) is None or round(ratio, 3) < 1:
        return None
    return (
        f"mse_ratio is {ratio:.3f}: a constant predicts the labels as well as these values do, "
        "so in an audited reward they save no judge calls."
    )


def show_summary(summary: dict[str, Any]) -> None:
    length, intervals = summary["length"], summary["intervals"]
    log.info("\nVerdict: %s. %s %s", summary["verdict"], *verdict_sentences(summary))
    if warning := mse_ratio_warning(summary):
        log.warning(warning)
    if summary["by_position"]:
        rows = [[f"{b['start']}-{b['stop']}", b["tokens"], b["metrics"]["auroc"]] for b in summary["by_position"]]
        show_table("AUROC by position", ["position", "tokens", "AUROC"], rows)
    show_table(
        f"Ranking {summary['n_rollouts']:,} roll-outs of {summary['n_problems']:,} problems",
        ["", "value", f"length alone ({length['prefers']})"],
        [
            ["AUROC, last token", summary["auroc_last"], length["auroc_last"]],
            [
                "AUROC, within problems",
                with_interval(summary["auroc_within"], intervals["auroc_within"]),
                length["auroc_within"],
            ],
            ["correlation with length", length["value_correlation"]],
            ["mse_ratio (a constant has 1)", summary["mse_ratio"]],
        ],
    )
    _show_accuracies(summary)
    if "process_f1" in summary:
        rows = [
            ["accuracy, with an error", summary["process_accuracy_with_error"], summary["n_with_error"]],
            ["accuracy, without an error", summary["process_accuracy_without_error"], summary["n_without_error"]],
            ["process F1", summary["process_f1"], summary["n_with_error"] + summary["n_without_error"]],
        ]
        title = f"Finding the first wrong step, as the first valued under {summary['step_threshold']:g}"
        show_table(title, ["", "value", "solutions"], rows)
    for note in summary["notes"]:
        log.info(note)


def _show_accuracies(summary: dict[str, Any]) -> None:
    names, headline = [name for name in METHODS if name in summary], summary["headline_n"]
    sizes = [n for n in summary["best_of_n"] if n.bit_count() == 1 and n < headline] + [headline]
    columns = {
        f"N = {n}": [
            *(with_interval(summary[name][n], summary["intervals"][name][n]) for name in names),
            summary["random_pick_at_n"][n],
            summary["problems_at_n"][n],
        ]
        for n in sizes[1:] or sizes
    }
    if groups_differ(summary):
        every = summary["among_all"]
        cells = [with_interval(every[name], every["intervals"][name]) for name in names]
        columns["all"] = [*cells, summary["random_pick"], summary["n_problems"]]
    shown = list(columns)[-3:]
    rows = zip([*map(METHODS.get, names), "random pick", "problems"], *(columns[x] for x in shown), strict=True)
    show_table("Accuracy when choosing among N, with 95% intervals", ["", *shown], list(map(list, rows)))
