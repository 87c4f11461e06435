"""Collection and replay."""

from trl_marl.data.collector import TeamCollector
from trl_marl.data.priorities import Priorities
from trl_marl.data.replay import Replay

__all__ = ["Priorities", "Replay", "TeamCollector"]
