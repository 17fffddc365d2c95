"""Rows to transcripts: the layouts, and the forms that messages come in."""
