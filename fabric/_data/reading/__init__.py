"""What every kind of loader reads with: a private copy of the user's loader, its workers, seeds and epochs."""
