"""What the user has asked for, as checked values, and the names that the package offers."""
