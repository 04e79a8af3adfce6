"""Judging candidates: where the work runs, what is remembered of it, and when to stop."""
