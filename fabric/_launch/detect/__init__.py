"""Which job this process is a rank of, and how it finds the other ranks."""
