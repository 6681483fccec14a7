"""The child process that compiles: `python -m imaging_io.compiled.compiling MODULE` prints the code in hex."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable

import llvmlite.binding as llvm
import numba

from imaging_io.compiled.linking import linked, this_machine
from imaging_io.compiled.primitives import OPTIONS

_OF_THE_C_LIBRARY = ("llvm.", "mem")  # all that a worker can link to


def machine_code(module: str) -> bytes:
    source = importlib.import_module(module)
    whole, *others = (_entry(getattr(source, name)) for name in source.__all__)
    for other in others:
        whole.link_in(other)
    machine = this_machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(whole, passes)
    needed = [one.name for one in whole.functions if one.is_declaration and not one.name.startswith(_OF_THE_C_LIBRARY)]
    if needed:
        raise TypeError(f"{module} allocates or raises, and so needs {', '.join(needed)}")
    code = machine.emit_object(whole)
    engine = linked(code)  # where LLVM cannot link, it may end the process: better this one than a worker
    if not all(map(engine.get_function_address, source.__all__)):
        raise LookupError(f"An entry of {module} is missing from its code")
    return code


def _entry(function: Callable[..., int]) -> llvm.ModuleRef:
    """A function's code with all else made private, so that what only Python would call is dropped."""
    kinds = [one.annotation for one in inspect.signature(function).parameters.values()]
    entry = numba.cfunc(numba.int64(*[numba.int64 if kind is int else kind for kind in kinds]), **OPTIONS)(function)
    # numba keeps a function apart from the wrapper that reports its errors. Joined, LLVM sees that there are none.
    code = llvm.parse_assembly(entry.inspect_llvm().replace("{ noinline }", "{ alwaysinline }"))
    for one in (*code.functions, *code.global_variables):
        if one.name == entry.native_name:
            one.name = function.__name__
        elif not one.is_declaration:
            one.linkage = "internal"
    return code


if __name__ == "__main__":
    print("", machine_code(sys.argv[1]).hex(), sep="\n", flush=True)
    os._exit(0)  # so that nothing else, such as a site's own hooks, prints the last line
