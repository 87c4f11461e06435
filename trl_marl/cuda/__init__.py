"""All that needs NVIDIA's driver: building and launching kernels, and capturing graphs.

The rest of the CUDA route is ordinary torch, so the tests can put a CPU in this package's place.
"""
