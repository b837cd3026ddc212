"""The calls of a set-up optimizer beyond a plain `step()`. Each is imported when a loop first makes it."""
