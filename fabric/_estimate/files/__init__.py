"""Files in a dry run: no weights are read, and nothing is written where it would stay."""
