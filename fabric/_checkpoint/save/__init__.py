"""The stages of a save: comparing the ranks, filtering, gathering, and writing in the background."""
