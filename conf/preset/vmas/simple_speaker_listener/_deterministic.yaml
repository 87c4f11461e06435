# @package _global_
defaults: [/preset/vmas/simple_speaker_listener/_actor_critic, _self_]
algo:
  action_regulariser: 0.05  # A speaker at its bounds says the same for every goal, and stays there.
