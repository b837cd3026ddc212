"""Which random numbers the ranks draw alike, and which are each rank's own."""
