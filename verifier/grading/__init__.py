"""Whether a reply is correct: where its answer stands, and the graders that `--grader` names."""
