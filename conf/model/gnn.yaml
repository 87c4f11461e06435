encoder_type: gnn
hidden: [64]
