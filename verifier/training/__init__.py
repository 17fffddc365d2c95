"""`Trainer`, and the loop that `verifier train` runs it in."""
