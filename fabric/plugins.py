"""The one kind of plugin: a precision, given as an object."""

from fabric._core.precision import Precision

__all__ = ["Precision"]
