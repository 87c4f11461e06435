"""Choose the fastest engine that gives VMAS's results."""

from trl_marl.envs.vmas.compiler.in_parts import PartsEngine
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.physics import PhysicsEngine
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.whole import WholeEngine
from trl_marl.envs.vmas.constants import Constants
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.errors import UsageError


def back_end_for(device_type: str) -> type[Kernel]:
    if device_type == "cpu":
        from trl_marl.envs.vmas.compiler.cpu_kernel import CpuKernel

        return CpuKernel
    from trl_marl.envs.vmas.compiler.cuda_kernel import CudaKernel

    return CudaKernel


def choose_engine(
    simulator: Simulator, constants: Constants, required: bool
) -> tuple[SurveyedEngine, str]:
    """The engine, and words that say which it is and why; ``required`` rules out plain VMAS.

    Without it, a kernel for a part of the step is taken only if it is quicker than VMAS's code.
    """
    back_end = back_end_for(simulator.blueprint.device.type)
    try:
        whole = WholeEngine(simulator, constants, back_end)
        variant = whole.prepare()
        route = f"compiled whole, to {variant.kernel.size:,} operations an env"
        return whole, "; ".join(filter(None, [route, whole.difference(variant)]))
    except Untraceable as reason:
        not_whole = str(reason)
    physics: PhysicsEngine | None
    why = f"{not_whole}; nor does its physics compile"
    try:
        physics = PhysicsEngine(simulator, constants, back_end)
        if not physics.pays(physics.prepare()) and not required:
            physics, why = None, f"its parts are too small to gain, and {not_whole}"
    except Untraceable as reason:
        physics, why = None, why + ("" if str(reason) == not_whole else f", because {reason}")
    if not back_end.stays_on_device:
        parts = PartsEngine(simulator, constants, back_end, physics, always=required)
        if names := parts.prepare():
            return parts, f"{names} compiled, the rest in VMAS, because {not_whole}"
    if physics:
        return physics, f"physics compiled, the rest in VMAS, because {not_whole}"
    return SurveyedEngine(simulator, constants), plain_route(simulator, why, required)


def plain_route(simulator: Simulator, why: str, required: bool) -> str:
    if required:
        raise UsageError(
            f"task.compile is true, but '{simulator.blueprint.file.name}' cannot be compiled, "
            f"because {why}. Set task.compile=auto to run it in plain VMAS."
        )
    return f"plain VMAS, because {why}"
