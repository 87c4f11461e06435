encoder_type: tarmac
encoder: [64]
memory: 64
hidden: [64]
