"""The loop of `fabric run`: rounds on one machine or several, and cold and warm restarts."""
