"""The pipeline that sets a module up, and models that are built empty and get their values in it."""
