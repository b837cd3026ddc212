"""temporary"""

from fabric._core.names import import_on_first_use
from fabric._fabric import Fabric
from fabric.connector import _is_using_cli

__all__ = ["Fabric", "_is_using_cli"]

# After `import fabric as L`, what was `L.fabric` in Lightning must serve as the package.
import_on_first_use(
    __name__,
    {name: f"fabric.{name}" for name in ("accelerators", "loggers", "plugins", "strategies", "utilities", "wrappers")}
    | {"_is_using_cli": "fabric.connector", "__version__": "fabric"},
)
