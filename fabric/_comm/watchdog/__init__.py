"""Numbering the calls that all ranks make, and ending a wait that cannot succeed."""
