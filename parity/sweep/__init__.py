"""What to run: YAML configs and the other case sources. Only `capture` imports a framework."""

from parity.sweep.config import load_config, shipped_configs
from parity.sweep.values import parse_shape

__all__ = ["load_config", "parse_shape", "shipped_configs"]
