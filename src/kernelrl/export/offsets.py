"""Print a plain controller's loop as C: its disturbance observer, before its law and filter."""

from dataclasses import replace

from kernelrl.export.controllers import action_limits, controller_module
from kernelrl.export.formulas import program_function
from kernelrl.export.interface import Interface, Module
from kernelrl.export.source import filled
from kernelrl.solvers.optimal_control.filtered import FilteredLaw
from kernelrl.solvers.optimal_control.offsets import CONDITIONS, OffsetObserver

__all__ = ["offset_free_module"]


def offset_free_module(law: FilteredLaw, observer: OffsetObserver, interface: Interface) -> Module:
    """Return the controller's C, with a loop that has a memory."""
    module, memory = controller_module(law, interface), observer.initial_memory
    source, P = module.source, interface.words["P"]
    role = "Estimate what the equations miss, and any state that was not read."
    loop = filled(
        "offsets.c",
        **interface.words,
        **action_limits(source, law.system, interface.single),
        remembered=len(memory),
        observe=program_function(source, "observe", observer.code.program, role),
        conditions=", ".join(f"{P}_{name.upper()}" for name in CONDITIONS),
    )
    sizes = f"#define {P}_BRIDGE_SAMPLES {observer.bridge}\n#define {P}_ESTIMATES {P}_STATES\n"
    return replace(
        module,
        public=f"{module.public}\n\n{loop}",
        definitions=module.definitions + sizes,
        bridges=True,
        invalid="infinite, or NaN with nothing to bridge it from",
        loop_header="predictive.h",
        memory=memory.tolist(),
    )
