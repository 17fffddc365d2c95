"""The baseline to beat: logistic regression on a solution's word n-grams, which checks no arithmetic."""

from pathlib import Path

import tyro
from datasets import Dataset
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline


def main(train: Path, test: Path, scored: Path, /) -> None:
    """Fit on the problems of TRAIN that have both outcomes. Write TEST to SCORED with a `value` column."""
    mixed = [row for row in Dataset.from_json(str(train)) if {0, 1} <= set(row["labels"])]
    words = TfidfVectorizer(ngram_range=(1, 3), min_df=2, token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    model = make_pipeline(words, LogisticRegression(max_iter=1000))
    model.fit([text for row in mixed for text in row["completions"]], [y == 1 for row in mixed for y in row["labels"]])
    rows = Dataset.from_json(str(test))
    values = [model.predict_proba(completions)[:, 1].tolist() for completions in rows["completions"]]
    rows.add_column("value", values).to_json(scored)


if __name__ == "__main__":
    tyro.cli(main)
