"""Record an update once and replay it from C: the CPU's route for ``compile``.

``torch.compile`` takes half a minute on these small updates, and then still pays for a Python call
and an allocation per matrix product. A recording takes a fraction of a second and pays neither.
"""

from trl_marl.learners.capture.library import available as available
from trl_marl.learners.capture.library import load as load
from trl_marl.learners.capture.program import Program as Program
