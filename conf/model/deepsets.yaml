encoder_type: deepsets
