"""Lightning's class for a true 16-bit precision."""

from fabric.plugins.precision._named import NamedPrecision


class HalfPrecision(NamedPrecision):
    """`"16-true"`, the default, or `"bf16-true"`."""

    names = ("16-true", "bf16-true")
    precision = "16-true"
