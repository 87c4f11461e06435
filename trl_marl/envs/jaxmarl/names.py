"""The names of JaxMARL's tasks, which are known without JAX."""

SMAX_MAPS = (
    *("3m", "8m", "25m", "2s3z", "3s5z", "5m_vs_6m", "10m_vs_11m", "27m_vs_30m"),
    *("3s5z_vs_3s6z", "3s_vs_5z", "6h_vs_8z"),
    *("smacv2_5_units", "smacv2_10_units", "smacv2_20_units"),
)
# Our name less "mpe_", and the class in `jaxmarl.environments`.
MPE_CLASSES = {
    "simple": "SimpleMPE",
    "simple_adversary": "SimpleAdversaryMPE",
    "simple_crypto": "SimpleCryptoMPE",
    "simple_facmac_3a": "SimpleFacmacMPE3a",
    "simple_facmac_6a": "SimpleFacmacMPE6a",
    "simple_facmac_9a": "SimpleFacmacMPE9a",
    "simple_push": "SimplePushMPE",
    "simple_reference": "SimpleReferenceMPE",
    "simple_speaker_listener": "SimpleSpeakerListenerMPE",
    "simple_spread": "SimpleSpreadMPE",
    "simple_tag": "SimpleTagMPE",
    "simple_world_comm": "SimpleWorldCommMPE",
}
NAMES = (
    *(f"smax_{name}" for name in SMAX_MAPS),
    *(f"mpe_{name}" for name in MPE_CLASSES),
    *("overcooked", "overcooked_v2"),
)
