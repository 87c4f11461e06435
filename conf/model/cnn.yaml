encoder_type: cnn
hidden: [128]
