"""What to run: YAML configs, the other case sources, --only and shards."""

from parity.core.values import parse_shape
from parity.sweep.config import load_config, shipped_configs

__all__ = ["load_config", "parse_shape", "shipped_configs"]
