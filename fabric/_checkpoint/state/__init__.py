"""How a state becomes a checkpoint's tree, and what is recorded beside it. Saves and loads share this."""
