"""Equations on tensors. They know nothing of keys, configs or optimisers."""
