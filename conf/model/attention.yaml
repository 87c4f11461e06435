encoder_type: attention
hidden: [64]
