"""Who this process is in its job, and starting, watching and ending the others. Imports no torch at load."""
