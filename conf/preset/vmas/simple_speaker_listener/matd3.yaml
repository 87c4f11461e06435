# @package _global_
defaults: [/preset/vmas/simple_speaker_listener/_deterministic]
