"""Compiles routines in this process, with llvmlite."""

import dataclasses
import functools
import importlib.util
import os
import sys
import threading
from typing import Any

from jaxquant.backends.base import Declined
from jaxquant.backends.cpu.ir import Routine
from jaxquant.backends.cpu.isa import ISAS, NEON, NEON_DOT, Isa, undetected_features

SETTING = "JAXQUANT_CPU_ISA"
# The first LLVM in which the intrinsics have the signatures that the kernels call.
_OLDEST_LLVM = 22
_LOCK = threading.RLock()
_compiled: set[str] = set()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host_isas() -> tuple[Isa, ...] | Declined:
    """The instruction sets that this machine can run, the fastest first."""
    if importlib.util.find_spec("llvmlite") is None:
        return Declined("the CPU kernels need the package llvmlite")
    if sys.platform == "win32":
        return Declined("the CPU kernels do not run on Windows")
    llvm = _llvm()
    if llvm.llvm_version_info[0] < _OLDEST_LLVM:
        return Declined(f"the CPU kernels need an llvmlite with LLVM {_OLDEST_LLVM} or later")
    if llvm.get_process_triple().startswith("arm64-apple"):  # LLVM lists no features there.
        return NEON_DOT, NEON
    features = llvm.get_host_cpu_features()
    features.update(undetected_features())
    found = [isa for isa in ISAS.values() if all(features.get(name) for name in isa.features)]
    if not found:
        return Declined("the CPU kernels need AVX2 or 64-bit Arm")
    tuning = llvm.get_host_cpu_name(), features.flatten() + ","
    return dataclasses.replace(found[0], tuning=tuning), *found[1:]


def chosen_isa() -> Isa | Declined:
    """The host's fastest instruction set, or the one that `JAXQUANT_CPU_ISA` names."""
    isas, wanted = host_isas(), os.environ.get(SETTING)
    if isinstance(isas, Declined):
        return isas
    if wanted and wanted not in (names := [isa.name for isa in isas]):
        raise ValueError(
            f"{SETTING} is {wanted!r}, but this machine runs only {names}. Set it to one of "
            "those, or unset it."
        )
    return next(isa for isa in isas if isa.name == wanted or not wanted)


def _new_machine(isa: Isa) -> Any:
    llvm, (cpu, more) = _llvm(), isa.tuning
    triple = llvm.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(isa.architecture):
        triple = f"{isa.architecture}-unknown-linux-gnu"
    features = more + ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


def _optimized(*routines: Routine) -> Any:
    """Optimizes routines as one module: starting LLVM's passes costs as much as a small routine."""
    llvm, machine = _llvm(), _machine(routines[0].isa)
    declarations = {name: text for each in routines for name, text in each.declarations.items()}
    texts = declarations | {each.name: each.text for each in routines}
    module = llvm.parse_assembly("\n".join(texts.values()), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The vectors and the unrolling are written out already.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def machine_code(*routines: Routine) -> bytes:
    """Compiles routines to an object file. The host need not be able to run it."""
    with _LOCK:
        return _machine(routines[0].isa).emit_object(_optimized(*routines))


@functools.cache
def _engine(isa: Isa) -> Any:
    """The JIT engine, which holds all code until exit. It owns its machine, so gets a new one."""
    return _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _new_machine(isa))


@functools.cache
def address(routine: Routine) -> int:
    """A routine's address, after compiling it and any new callees. A cached one takes no lock."""
    with _LOCK:
        engine = _engine(routine.isa)
        if new := [each for each in routine.with_callees() if each.name not in _compiled]:
            engine.add_object_file(_llvm().ObjectFileRef.from_data(machine_code(*new)))
            engine.finalize_object()
            _compiled.update(each.name for each in new)
        return engine.get_function_address(routine.name)
