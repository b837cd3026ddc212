"""temporary"""

from fabric._launch.environment import ClusterEnvironment

__all__ = ["ClusterEnvironment"]
