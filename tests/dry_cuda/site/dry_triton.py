"""Gives Triton's kernels their values. Each is really compiled and launched, then interpreted.

The hook is on the compiled kernel's launcher, so it also sees launches that skip `JITFunction.run`.
The interpreter gets the types and constants that the kernel was compiled for, as a GPU would.
"""

import threading
from unittest import mock

import numpy
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import interpreter

_NUMBERS = {"i1": "?", "u1": "?", "i32": "i4", "u32": "u4", "i64": "i8", "u64": "u8", "fp32": "f4"}
# These have only 1-D blocks, no reduction and no branch on a value, so their programs can be
# interpreted side by side, which is many times faster.
_ELEMENTWISE = {"normalize_kernel"}
_PROGRAMS_AT_ONCE = 128
_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


def install():
    build, cast = CudaLauncher.__init__, interpreter.InterpreterBuilder.cast_impl

    def build_and_hook(launcher, source, metadata):
        build(launcher, source, metadata)
        launcher.launch = _then_interpret(launcher.launch, source)

    def cast_to_nearest(builder, value, kind):
        if not (value.dtype.scalar.is_fp32() and kind.scalar.is_bf16()):
            return cast(builder, value, kind)
        return interpreter.TensorHandle(_bfloat16_bits(value.data), kind.scalar)

    CudaLauncher.__init__ = build_and_hook
    interpreter.InterpreterBuilder.cast_impl = cast_to_nearest


def _then_interpret(launch, source):
    def launch_and_interpret(*args):
        launch(*args)
        # Triton 3.8 passes the kernel's arguments as one tuple, and 3.6 one by one.
        values = args[-1] if isinstance(args[-1], tuple) else args[-len(source.signature) :]
        arguments = [
            _argument(source, position, name, value)
            for position, (name, value) in enumerate(zip(source.signature, values, strict=True))
        ]
        with _interpreter_lock, numpy.errstate(all="ignore"):
            kernel = interpreter.InterpretedFunction(source.fn.fn)
            if source.name in _ELEMENTWISE and args[1:3] == (1, 1):
                _run_side_by_side(kernel, arguments, programs=args[0])
            else:
                kernel.run(*arguments, grid=args[:3], warmup=False)

    return launch_and_interpret


def _run_side_by_side(kernel, arguments, programs):
    """`program_id` is a column of ids, so NumPy's broadcasting gives each program a row."""
    builder, Handle = interpreter.interpreter_builder, interpreter.TensorHandle
    load, store = builder.create_masked_load, builder.create_masked_store
    ids = numpy.arange(programs, dtype=numpy.int32)[:, None]

    def program_id(axis):
        first = builder.grid_idx[0] * _PROGRAMS_AT_ONCE
        return Handle(ids[first : first + _PROGRAMS_AT_ONCE], tl.int32)

    def splat(kind, scalar):
        return Handle(scalar.data.repeat(int(*kind.shape), axis=-1), scalar.dtype.scalar)

    def alike(*handles):
        shape = numpy.broadcast_shapes(*(h.data.shape for h in handles if h is not None))
        return [
            None if h is None else Handle(numpy.broadcast_to(h.data, shape).copy(), h.dtype)
            for h in handles
        ]

    with mock.patch.multiple(
        builder,
        create_get_program_id=program_id,
        create_splat=splat,
        create_masked_load=lambda *args: load(*alike(*args[:3]), *args[3:]),
        create_masked_store=lambda *args: store(*alike(*args[:3]), *args[3:]),
    ):
        kernel.run(*arguments, grid=(-(-programs // _PROGRAMS_AT_ONCE),), warmup=False)


def _argument(source, position, name, value):
    """`value` as the compiled kernel would see it."""
    kind = source.signature[name]
    if kind == "constexpr":
        return source.constants[position,]
    if hasattr(value, "data_ptr"):
        value = value.data_ptr()
    for attribute, divisor in source.attrs.get((position,), ()):
        if attribute == "tt.divisibility" and value % divisor:
            raise RuntimeError(
                f"{source.name} was compiled for `{name}` divisible by {divisor}, and got {value}"
            )
    data = numpy.array([value], dtype="u8" if kind.startswith("*") else _NUMBERS[kind])
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _bfloat16_bits(values):
    """Rounds to nearest even, as a GPU does. The interpreter truncates."""
    bits = values.view(numpy.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return numpy.where(numpy.isnan(values), 0x7FC0, rounded).astype(numpy.uint16)
