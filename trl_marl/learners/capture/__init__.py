"""Record an update once and replay it as machine code: the CPU's route for ``compile``.

``torch.compile`` takes half a minute on these small updates, and then still pays for a Python call
and an allocation per matrix product. A recording takes a second and pays neither.

The rehearsal, the comparison and the watch on Python's state serve the GPU's route too.
"""

from trl_marl.learners.capture.program import Program as Program
