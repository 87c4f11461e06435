"""The one table of TensorDict key names. Axes are ``[batch, time, agent, feature]``.

Per-agent entries live under their group, as ``(group, OBSERVATION)``. Shapes below leave out
the batch and time axes; ``n`` is the size of the group.
"""

NEXT = "next"

# At the root.
STATE = "state"  # [S]; under a group, a state per agent: [n, S]
DONE = "done"  # [1] bool: the episode ended, for either reason below
TERMINATED = "terminated"  # [1] bool: the task ended; nothing is bootstrapped
TRUNCATED = "truncated"  # [1] bool: a time limit cut the episode
IS_INIT = "is_init"  # [1] bool: first step of an episode; memory starts from zero
VALID = "valid"  # [1] bool: a real step that is trained on, not padding or burn-in
DISCOUNT = "discount"  # [1]: gamma ** k of a sample that spans k steps
IMPORTANCE = "importance"  # [1], from prioritised replay: the weight of a step's error
SLOT = "slot"  # [1] int, likewise: where the error of its transition or window is to be written

# Under a group, from the environment.
OBSERVATION = "observation"  # [n, F], an image, or a TensorDict of [n, ...] fields
ACTION_MASK = "action_mask"  # [n, sum of choices] bool: legal choices, components side by side
ALIVE = "alive"  # [n, 1] bool: the agent takes part in this step
REWARD = "reward"  # [n, 1], under NEXT
OWN_REWARD = "own_reward"  # [n, 1], under NEXT, from replay: for a return that ends at death
INFO = "info"  # a TensorDict of float32 [n, ...], nested as the env's info; one number is [n, 1]
HAS_INFO = "has_info"  # bools like INFO, for the keys that can be absent; those are then zero

# Under a group, from the policy.
ACTION = "action"  # continuous [n, A]; discrete [n]; multi-discrete [n, components]
SAMPLE = "action_sample"  # [n, A]: a Gaussian draw before it is clipped to the bounds
LOG_PROB = "action_log_prob"  # [n, A] if continuous, else [n, components]
EXPLORED = "explored"  # [n, 1] bool, if marked: epsilon's coin won; at replay's root, anyone's
LOGITS = "logits"  # [n, sum of choices]
LOC = "loc"  # [n, A]: mean before squashing, in units where the bounds are -1 and 1
SCALE = "scale"  # [n, A]
ACTION_VALUE = "action_value"  # [n, sum of choices]
FEATURES = "features"  # [n, width]: an actor's last hidden layer
MEMORY = "memory"  # [n, H]
PREVIOUS_ACTION = "previous_action"  # [n, encoded action]

# Under a group, from critics and learners.
VALUE = "state_value"  # [n, 1]
OLD_VALUE = "old_state_value"  # [n, 1]
VALUE_TARGET = "value_target"  # [n, 1]
ADVANTAGE = "advantage"  # [n, 1]
FACTOR = "factor"  # [n, 1]: product of the ratios of the agents that have had their turn
ENCODED_ACTION = "encoded_action"  # [n, encoded action]: in [-1, 1], or one-hot per component
Q_VALUE = "q_value"  # [n, critics]
CHOICE_VALUES = "choice_values"  # [n, sum of choices]: Q of each choice, given all the others
LAST_JOINT_ACTION = "last_joint_action"  # at the root: [all agents' encoded actions] a step before
ENCODING = "encoding"  # at the root, followed by "_" and a team's first group: [agents, width]
CRITIC_MEMORY = "critic_memory"  # at the root, followed by "_" and the group: [n or 1, H]

# Read and written by mixers; U counts a team's agents and action components.
UTILITIES = "utilities"  # [U, 1]
BEST_UTILITIES = "best_utilities"  # [U, 1]
MIXER_STATE = "mixer_state"  # [S]
JOINT_ACTION = "joint_action"  # [sum of the team's encoded actions]
TEAM_VALUE = "team_value"  # [1]
