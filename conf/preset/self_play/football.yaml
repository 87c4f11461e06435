# @package _global_
# Two against two, with one policy on both sides.
choose: {algo: mappo, task: vmas/football}
frames: 60000000
num_envs: 256
self_play:
  enabled: true
task:
  max_steps: 500
  kwargs:
    n_blue_agents: 2
    n_red_agents: 2
    ai_red_agents: false
    # By default nothing draws an agent over the last 0.4 to the ball, so it is rarely touched.
    distance_to_ball_trigger: 0
    pos_shaping_factor_agent_ball: 1
algo:
  # With a shorter horizon agents stop just before the ball, since touching it ends that reward.
  gamma: 0.99
  gae_lambda: 0.95
  lr: 0.001
  final_lr: 0.2
  epochs: 2
  critic_output: team
