"""The plan file and its migrations."""
