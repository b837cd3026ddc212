"""The set-up module and optimizer, and the order of a step."""
