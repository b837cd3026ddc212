"""`fabric estimate`: a dry run of a script as rank 0 of its job, with tensors that have shapes but no memory.

Unlike the rest of fabric, this package replaces functions of torch, of fabric and of Python. It does so only in a
process that `dry_run.py` forks for one estimate. No job imports it.
"""
