"""What the gradient engine keeps: which parameters were set up, what their gradients hold, and the pass under way."""
