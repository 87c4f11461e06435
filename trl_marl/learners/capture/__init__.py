"""Record an update once, and replay it as machine code or as a CUDA graph.

``torch.compile`` takes half a minute on these small updates, and then still pays for a Python call
and an allocation per matrix product. A recording takes a second and pays neither.
"""

from trl_marl.learners.capture.program import Program as Program
