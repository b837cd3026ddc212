"""How an optimizer's step is taken across ranks."""
