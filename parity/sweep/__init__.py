"""What to run: YAML configs, the other case sources, --only and shards."""

from parity.sweep.config import load_config, shipped_configs
from parity.sweep.values import parse_shape

__all__ = ["load_config", "parse_shape", "shipped_configs"]
