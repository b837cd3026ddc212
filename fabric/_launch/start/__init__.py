"""Starting the ranks of one machine, from a script or for a function, and what a new rank does first."""
