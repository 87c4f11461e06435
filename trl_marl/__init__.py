"""Multi-agent reinforcement learning on TorchRL and VMAS."""
