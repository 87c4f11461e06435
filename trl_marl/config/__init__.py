"""Typed settings, and their loading from overrides, files and ``conf/``."""

from trl_marl.config.algo import AlgoConfig
from trl_marl.config.compose import read_config as read_config
from trl_marl.config.convert import to_data as to_data
from trl_marl.config.family import Family
from trl_marl.config.load import load_config
from trl_marl.config.schema import Config

__all__ = ["AlgoConfig", "Config", "Family", "load_config"]
