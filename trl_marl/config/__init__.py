"""Typed settings, and their loading from overrides, files and ``conf/``."""

from trl_marl.config.convert import to_data as to_data
from trl_marl.config.load import load_config
from trl_marl.config.load import read_config as read_config
from trl_marl.config.schema import Config

__all__ = ["Config", "load_config"]
