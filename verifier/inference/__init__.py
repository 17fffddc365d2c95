"""Running a trained value model."""
