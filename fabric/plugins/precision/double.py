"""Lightning's class for fp64."""

from fabric.plugins.precision._named import NamedPrecision


class DoublePrecision(NamedPrecision):
    """`"64-true"`."""

    names = ("64-true",)
    precision = "64-true"
