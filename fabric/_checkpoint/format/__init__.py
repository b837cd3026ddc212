"""What is in a checkpoint's files, and reading and writing one file."""
