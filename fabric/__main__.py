"""`python -m fabric` is the `fabric` command."""

from fabric._cli import main

if __name__ == "__main__":
    main(prog_name="fabric")
