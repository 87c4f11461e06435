"""Turn a function of tensors, with its side effects on weights, into one graph."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trl_marl.cuda import graphs
from trl_marl.learners.capture import Program
from trl_marl.learners.capture.graphed import Graphed

Graph = Callable[..., list[Tensor]]


def compile_function(function: Graph, inputs: Sequence[Tensor]) -> Graph:
    """Neither route changes a weight or draws a number until its result is called."""
    return (Graphed if graphs.are_for(inputs[0].device) else Program)(function, inputs)
