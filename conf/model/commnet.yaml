encoder_type: commnet
hidden: [64]
