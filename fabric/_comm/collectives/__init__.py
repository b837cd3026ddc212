"""The collectives on nested data, and the checks that come before them, written once for every transport."""
