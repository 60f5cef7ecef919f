"""Builds a Numba function into a self-contained object file, and loads one.

Numba's own cache holds code for one CPU model and one install path, and needs Numba's whole compiler started
in order to load it. An object file has none of these limits, and loads in about a millisecond.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.core.codegen import JITCPUCodegen, JitEngine

from tensorsift_kernels.cpu.runtime import target

ENTRY = "kernel"
C_LIBRARY = {"memcpy", "memmove", "memset", "fma", "fmaf", "sqrt", "sqrtf"}

_load_lock = threading.Lock()
_library_numbers = itertools.count()
_libraries: list[Any] = []  # Code is unloaded with its library.


def build(function: Callable[..., Any], signature: Any, level: target.Level) -> bytes:
    """Compile `function` to an object file. Only for compiler processes: it disables Numba's JIT."""
    _stop_at_ir()
    target.building = level
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = _machine(level)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = True
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    imports = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    if imports - C_LIBRARY:
        raise TypeError(
            f"a kernel may not raise or allocate, but this one calls {sorted(imports - C_LIBRARY)}; "
            "a `range` whose step is not a constant can raise"
        )
    code: bytes = machine.emit_object(module)
    return code


def load(code: bytes) -> int:
    """The address of the kernel in an object file from `build`."""
    with _load_lock:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
        library = builder.link(_linker(), f"kernel{next(_library_numbers)}")
        _libraries.append(library)
        return int(library[ENTRY])


def _stop_at_ir() -> None:
    """Keep Numba from making machine code of its own. That takes time, and LLVM can abort on it."""
    JitEngine.finalize_object = JitEngine.get_function_address = lambda *_: 0
    JITCPUCodegen.set_env = lambda *_: None


def _machine(level: target.Level) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    features = ",".join(filter(None, [*(f"+{need}" for need in level.needs), level.tuning]))
    host = binding.Target.from_triple(binding.get_process_triple())
    return host.create_target_machine(level.cpu, features, opt=3, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    """JITLink maps an object's sections together. The default linker aborts if they land 2 GiB apart."""
    return binding.create_lljit_compiler(_machine(target.LEVELS["generic"]), use_jit_link=True)
