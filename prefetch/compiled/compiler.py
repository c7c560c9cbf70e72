"""The compiler's process: `python compiler.py MODULE DIGEST OUTPUT LOG`.

Numba compiles the module's loops. Each gets an entry point for Python, and all go into one object
file that needs nothing but Python's C API and the C library.
"""

import ctypes
import hashlib
import importlib
import os
import sys
import tempfile
from collections.abc import Container
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

BYTE, INT, SIZE = ir.IntType(8), ir.IntType(32), ir.IntType(64)
POINTER = BYTE.as_pointer()
# CPython's `Py_buffer`, the places of the fields that are read, and the flags that ask for one.
BUFFER = ir.LiteralStructType(
    [POINTER, POINTER, SIZE, SIZE, INT, INT, POINTER, *[SIZE.as_pointer()] * 3, POINTER]
)
DATA, ITEM_SIZE, DIMENSIONS, SHAPE, STRIDES = 0, 3, 5, 7, 8
LAYOUT_FLAGS = {"A": 0x18, "C": 0x38}


def main(module: str, digest: str, output: str, log: str) -> None:
    sys.modules["prefetch_compiler"] = sys.modules[__name__]
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would take seconds to import.
    _skip_package_initializers()
    from prefetch.compiled import loops, sources

    importlib.import_module(module)
    hashed = sources.read(module)
    if sources.digest(hashed) != digest:
        raise RuntimeError("its source has changed since the program started")
    linked = binding.parse_assembly("")
    for index, (loop, declared) in enumerate(loops.LOOPS.get(module, ())):
        loop.compile(declared)
        loop.disable_compile()  # A later loop that calls this one converts its arguments.
        (signature,) = loop.signatures
        code = binding.parse_assembly(loop.inspect_llvm(signature))
        entry = _entry(f"loop_{index}", loop.__name__, loop.overloads[signature])
        code.link_in(binding.parse_assembly(str(entry)))
        for symbol in (*code.functions, *code.global_variables):
            if not symbol.is_declaration and symbol.name != f"loop_{index}":
                symbol.linkage = "internal"
        linked.link_in(code)
    _check_symbols(linked)
    _check_imports(hashed)
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    cpu, features = os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"]
    machine = target.create_target_machine(cpu, features, opt=3, reloc=relocation, jit=True)
    machine_code = machine.emit_object(linked)
    # Another host may be writing the same code.
    descriptor, partial = tempfile.mkstemp(".partial", dir=Path(output).parent)
    with open(descriptor, "wb") as file:
        file.write(machine_code + hashlib.sha256(machine_code).digest())
    os.replace(partial, output)
    Path(log).unlink(missing_ok=True)


def _skip_package_initializers() -> None:
    """Make our modules importable without the packages' own code, which imports torch."""
    top = Path(__file__).parents[1]
    for initializer in top.rglob("__init__.py"):
        name = ".".join(initializer.parent.relative_to(top.parent).parts)
        package = sys.modules[name] = _Package(name)
        package.__path__ = [str(initializer.parent)]


class _Package(ModuleType):
    """A package whose `__init__.py` has not run."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        child = f"{self.__name__}.{name}"
        if child in sys.modules or Path(self.__path__[0], f"{name}.py").is_file():
            return importlib.import_module(child)
        return _Placeholder(child)


class _Placeholder:
    """Stands for what an `__init__.py` defines, in annotations and in the arguments of probes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: object, **options: object) -> Self:
        return self

    __or__ = __ror__ = __call__
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError(f"compiled code cannot depend on {self._name}: move it out of __init__.py")

    def __eq__(self, other: object) -> bool:
        return bool(self) if isinstance(other, int | float | str | bytes) else self is other

    def __repr__(self) -> str:
        return f"<{self._name}, from an __init__.py>"


def _check_imports(hashed: Container[str]) -> None:
    """Raise if a file of ours has run whose change would not give the code another name."""
    for name, module in sys.modules.items():
        if name.startswith("prefetch.") and not isinstance(module, _Package) and name not in hashed:
            raise RuntimeError(f"import {name} at the top of a module, and by its full name")


def _check_symbols(code: binding.ModuleRef) -> None:
    """Raise if the code calls Numba's runtime. LLVM would abort the process that loads it."""
    process = ctypes.CDLL(None)
    for symbol in (*code.functions, *code.global_variables):
        external = symbol.is_declaration and not symbol.name.startswith("llvm.")
        if external and not hasattr(process, symbol.name):
            raise RuntimeError(f"the code needs {symbol.name}, which only Numba's process has")


def _entry(symbol: str, name: str, compiled: Any) -> Any:
    """A module with a C function that unpacks Python's arguments and calls a compiled loop."""
    context, signature = compiled.target_context, compiled.signature
    module = context.create_module(symbol)
    prototype = ir.FunctionType(POINTER, [POINTER, POINTER.as_pointer(), SIZE])
    function = ir.Function(module, prototype, symbol)
    _, objects, count = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    buffers: list[Any] = []

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.call(cgutils.get_or_insert_function(module, kind, name), arguments)

    def leave(result: Any) -> None:
        for buffer in buffers:
            call("PyBuffer_Release", ir.VoidType(), buffer)
        builder.ret(result)

    def fail_if(condition: Any, error: str = "", message: str = "") -> None:
        with builder.if_then(condition, likely=False):
            if error:
                text = context.insert_const_string(module, f"{name}: {message}")
                kind = module.globals.get(error) or ir.GlobalVariable(module, POINTER, error)
                call("PyErr_SetString", ir.VoidType(), builder.load(kind), text)
            leave(POINTER(None))

    def differs(value: Any, expected: int) -> Any:
        return builder.icmp_signed("!=", value, value.type(expected))

    def number(source: Any, kind: Any) -> Any:
        wide: Any
        if isinstance(kind, types.Float):
            value, wide = call("PyFloat_AsDouble", ir.DoubleType(), source), types.float64
        else:
            value, wide = call("PyLong_AsLongLong", SIZE, source), types.int64
        fail_if(cgutils.is_not_null(builder, call("PyErr_Occurred", POINTER)))
        if kind == types.boolean:
            return differs(value, 0)
        return context.cast(builder, value, wide, kind)

    def array(source: Any, kind: Any) -> Any:
        buffer = cgutils.alloca_once(builder, BUFFER)
        flags = INT(LAYOUT_FLAGS[kind.layout])
        fail_if(differs(call("PyObject_GetBuffer", INT, source, buffer, flags), 0))
        buffers.append(buffer)

        def field(index: int) -> Any:
            return builder.load(cgutils.gep_inbounds(builder, buffer, 0, index))

        def items(index: int) -> list[Any]:
            return [builder.load(builder.gep(field(index), [INT(i)])) for i in range(kind.ndim)]

        size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        wrong = builder.or_(differs(field(DIMENSIONS), kind.ndim), differs(field(ITEM_SIZE), size))
        fail_if(wrong, "PyExc_TypeError", f"expected an {kind}")
        value = context.make_array(kind)(context, builder)
        data = builder.bitcast(field(DATA), value.data.type)
        layout = {"shape": items(SHAPE), "strides": items(STRIDES), "itemsize": SIZE(size)}
        context.populate_array(value, data=data, meminfo=None, **layout)
        return value._getvalue()

    fail_if(differs(count, len(signature.args)), "PyExc_TypeError", "wrong number of arguments")
    arguments = []
    for index, kind in enumerate(signature.args):
        unpack = array if isinstance(kind, types.Array) else number
        arguments.append(unpack(builder.load(builder.gep(objects, [INT(index)])), kind))
    thread = call("PyEval_SaveThread", POINTER)
    loop = context.declare_function(module, compiled.fndesc)
    status, result = context.call_conv.call_function(
        builder, loop, signature.return_type, signature.args, arguments
    )
    call("PyEval_RestoreThread", ir.VoidType(), thread)
    fail_if(status.is_error, "PyExc_IndexError", "an access is out of bounds, or the loop raised")
    if signature.return_type == types.void:
        leave(call("Py_BuildValue", POINTER, context.insert_const_string(module, "")))
    else:
        result = context.cast(builder, result, signature.return_type, types.int64)
        leave(call("PyLong_FromLongLong", POINTER, result))
    return module


if __name__ == "__main__":
    main(*sys.argv[1:])
