"""Checked values and small pure helpers that every other layer may use."""
