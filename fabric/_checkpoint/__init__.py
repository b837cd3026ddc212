"""Checkpoints: from live objects to plain trees and back, and from plain trees to files and back."""
