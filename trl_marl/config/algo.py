"""The settings of each family. An algorithm is a file in ``conf/algo`` that sets some of them."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from trl_marl.config.reads import Watched
from trl_marl.config.types import Count, Fraction, Natural, NonNegative, Positive, Provisional

CriticInput = Literal["auto", "local", "joined", "state", "agent_state"]
RewardScaling = Literal["none", "scale", "standardise", "centre"]
Order = Literal["simultaneous", "random", "fixed"]

# What a stored config means if it is too old to name a setting, where that is not the default.
BEFORE_THEY_EXISTED = {
    "scale_free_values": False,
    "saturation_penalty": 0.0,
    "critic_head_start": 0,
}


@dataclass
class AlgoConfig(Watched):
    """The ``algo`` settings of every family. A new family's config is a dataclass that extends it.

    Each field that it adds needs a default and a type, and is then set as ``algo.FIELD=VALUE``.

    Args:
        name: the algorithm, which is the name of its file in ``conf/algo``.
        recipe: the family: one of ours by name, or ``FILE.py[:NAME]`` or ``module:NAME``.
        steps: of each env between updates.
        gamma: the discount.
        lr: the first learning rate of actors, or of Q-networks and their mixer.
        final_lr: the share of each learning rate that is left at the end of the run.
        adam_eps: Adam's epsilon.
        max_grad_norm: the gradient clip; None for none.
        huber: where a critic's squared error turns linear; None for never.
        optimiser: ``adam``, or ``rmsprop`` or ``radam`` of ``torch.optim``, which are not compiled.
        bootstrap_time_limits: false treats a time limit as the end of all reward.
    """

    name: str
    recipe: str
    steps: Count = 100
    gamma: Fraction = 0.95
    lr: Positive = 1e-3
    final_lr: Fraction = 0.0
    adam_eps: Positive = 1e-8
    max_grad_norm: Positive | None = 10.0
    huber: Positive | None = None
    _: KW_ONLY
    optimiser: Literal["adam", "rmsprop", "radam"] = "adam"
    bootstrap_time_limits: bool = True


@dataclass
class PolicyGradientConfig(AlgoConfig):
    lr: Positive = 2e-3
    critic_output: Literal["agent", "team"] = "agent"
    epochs: Count = 4
    minibatches: Count = 8
    chunk_length: Count | None = 10  # None trains a GRU on whole rollouts
    gae_lambda: Fraction = 0.9
    n_step: Count | None = None  # returns of so many rewards, in place of GAE's
    clip: Positive | None = 0.2
    value_clip: Positive | None = None
    entropy: NonNegative = 0.003
    log_std: float = -0.5  # where a Gaussian's starts, in half ranges of the action
    aggregation: Literal["prod", "mean", "each"] = "prod"
    active_masks: bool = True
    normalise_advantages: bool = True
    normalise_values: bool = True
    scale_free_values: bool = True  # the value normaliser assumes no size or offset of rewards
    popart: bool = False  # the critic's last layer moves against that normaliser


@dataclass
class OnPolicyConfig(PolicyGradientConfig):
    order: Order = "simultaneous"
    critic: Literal["value", "counterfactual"] = "value"
    critic_input: CriticInput = "auto"
    critic_lr: Positive = 2e-3
    critic_epochs: Count | None = None  # by default `epochs`
    critic_tau: Fraction | None = None  # bootstrap from a target critic that moves by this share
    max_kl: Positive | None = None  # a trust-region step takes the place of the actor's optimiser
    cg_iterations: Count = 10
    cg_damping: NonNegative = 0.1
    line_search_trials: Count = 10
    line_search_backtrack: Fraction = 0.8
    line_search_accept: Fraction = 0.5


@dataclass
class MatConfig(PolicyGradientConfig):
    critic_output: Literal["agent", "team"] = "team"
    decoder: bool = True  # false is MAT-Dec, whose actors read only their own observations
    width: Count = 64
    blocks: Count = 1
    heads: Count = 1


@dataclass
class ReplayConfig(AlgoConfig):
    steps: Count = 25
    updates: Count = 32  # after each batch
    batch_size: Count = 256  # transitions in a minibatch
    batch_sequences: Count = 32  # sequences in a minibatch, where those are replayed
    sequence_length: Count | None = 10  # None replays whole episodes
    burn_in: Natural = 5
    n_step: Literal["auto"] | Count = "auto"
    buffer_size: Count = 1_000_000  # frames, on each rank
    buffer_storage: Literal["device", "cpu", "disk"] = "device"
    buffer_folder: str | None = None  # for `disk`; by default the system's temporary folder
    warm_up: Natural = 10_000  # frames of uniform actions before the first update
    reward_scaling: RewardScaling = "centre"
    tau: Fraction = 0.02
    target_period: Count | None = None  # copy the targets this often instead
    epsilon_start: Fraction = 0.0
    epsilon_end: Fraction = 0.0
    epsilon_frames: Count | None = None  # by default a fifth of the run
    _: KW_ONLY
    prioritised: bool = False
    priority_alpha: Fraction | None = None  # by default 0.6 for transitions, 0.9 for sequences
    priority_beta: Fraction | None = None  # at the start: 0.4 and 0.6
    priority_final_beta: Fraction | None = None  # at the end: 1 and 0.6
    priority_period: Count | None = None  # the most updates before new priorities take effect

    def __post_init__(self) -> None:
        if self.n_step == "auto":  # A recipe that hands it to its own parts gets one-step targets.
            self.n_step = Provisional(1)


@dataclass
class OffPolicyConfig(ReplayConfig):
    actor: Literal["deterministic", "soft", "regression"] = "deterministic"
    critic: Literal["network", "mixed", "table"] = "network"
    order: Order = "simultaneous"
    teammates: Literal["replayed", "current"] = "replayed"
    critic_input: CriticInput = "auto"
    critic_output: Literal["agent", "team"] = "agent"
    critic_lr: Positive = 2e-3
    twins: Count = 1
    policy_delay: Count = 1
    # Deterministic actors.
    noise: NonNegative = 0.3
    smoothing: NonNegative = 0.0
    smoothing_clip: NonNegative = 0.5
    action_regulariser: NonNegative = 0.0
    # Discrete actions.
    estimator: Literal["auto", "stgs", "tags", "grmck", "gst", "exact"] = "auto"
    estimator_temperature: Positive = 1.0
    tags_start: Positive = 2.5
    tags_end: Positive = 0.5
    tags_updates: Count | None = None  # by default all of the run's
    grmck_samples: Count = 10
    gst_gap: Positive = 1.0
    logit_regulariser: NonNegative = 0.001
    target_action: Literal["sample", "greedy"] = "sample"
    # Soft actors.
    temperature: NonNegative = 0.1
    learn_temperature: bool = True
    temperature_lr: Positive = 1e-3
    continuous_entropy: float = 1.0  # the target is minus this for each dimension
    discrete_entropy: Fraction = 0.2  # the target is this share of the largest entropy
    joint_entropy: bool = False
    # The mixed critic, and regression on the table critic.
    mixer: Literal["sum", "qmix", "free"] = "qmix"
    mixer_width: Count = 32
    hypernetwork: Count | None = 64
    fit: Literal["all", "greedy"] = "all"
    _: KW_ONLY
    critic_head_start: Literal["auto"] | Natural = "auto"  # updates before the actors first move
    saturation_penalty: NonNegative = 0.01  # on a deterministic actor's outputs before their tanh


@dataclass
class QLearningConfig(ReplayConfig):
    mixer: Literal["none", "sum", "qmix", "qplex"] = "qmix"
    mixer_input: str = "auto"  # auto, state, joined, or a key: "GROUP.KEY" or "GROUP.KEY.AGENT"
    mixer_width: Count = 32
    hypernetwork: Count | None = 64  # None makes the mixing weights linear in the state
    qplex_heads: Count = 4
    double: bool = True
    duelling: bool = False
    td_lambda: Fraction | None = None
    _: KW_ONLY
    objective: Literal["td", "optimistic", "central", "qtran"] = "td"  # the middle two are weighted
    free_hidden: list[Count] = field(default_factory=lambda: [64, 64])  # of Q*, or of Q_jt and V
    low_weight: Fraction = 0.1  # weighted QMIX's alpha
    optimal_weight: NonNegative = 1.0  # QTRAN's
    non_optimal_weight: NonNegative = 0.1


@dataclass
class PQNConfig(AlgoConfig):
    steps: Count = 16
    lr: Positive = 2e-3
    max_grad_norm: Positive | None = 1.0
    mixer: Literal["none", "sum"] = "none"
    epochs: Count = 2
    minibatches: Count = 8
    td_lambda: Fraction = 0.65
    reward_scaling: RewardScaling = "centre"
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.1
    epsilon_frames: Count | None = None  # by default a fifth of the run
