"""Choose the fastest engine that gives VMAS's results."""

from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.physics import PhysicsEngine
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.whole import WholeEngine
from trl_marl.envs.vmas.engine import Engine
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.survey import Survey
from trl_marl.errors import UsageError


def back_end_for(device_type: str) -> type[Kernel]:
    if device_type == "cpu":
        from trl_marl.envs.vmas.compiler.cpu_kernel import CpuKernel

        return CpuKernel
    from trl_marl.envs.vmas.compiler.torch_kernel import TorchKernel

    return TorchKernel


def choose_engine(simulator: Simulator, survey: Survey, required: bool) -> tuple[Engine, str]:
    """The engine, and words that say which it is and why; ``required`` rules out plain VMAS."""
    back_end = back_end_for(simulator.blueprint.device.type)
    try:
        whole = WholeEngine(simulator, survey, back_end)
        return whole, f"compiled whole, to {whole.prepare().size:,} operations an env"
    except Untraceable as reason:
        not_whole = str(reason)
    try:
        physics = PhysicsEngine(simulator, survey, back_end)
        physics.prepare()
        return physics, f"physics compiled, the rest in VMAS, because {not_whole}"
    except Untraceable as reason:
        why = f"{not_whole}; nor does its physics compile"
        why += "" if str(reason) == not_whole else f", because {reason}"
    if required:
        raise UsageError(
            f"task.compile is true, but '{simulator.blueprint.file.name}' cannot be compiled, "
            f"because {why}. Set task.compile=auto to run it in plain VMAS."
        )
    return Engine(simulator, survey), f"plain VMAS, because {why}"
