"""Context parallelism: each rank computes one stretch of every sequence."""
