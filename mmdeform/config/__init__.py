"""Find, read and edit configs. This package reads no dataset and builds no model."""

from .loader import get_config_name, read_config, wrap_config_errors
from .task import Task
from .traversal import walk_config_nodes

__all__ = ["Task", "get_config_name", "read_config", "walk_config_nodes", "wrap_config_errors"]
