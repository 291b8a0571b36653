"""Machine code for the CPU's two passes, from LLVM.

The loops are written as vectors, so no optimizing pass runs and a kernel compiles in
milliseconds. There is no fast math: an element's result is the same in any lane or thread.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from launcher.optim.kernels.trace import Program

BLOCK_SIZE = 1 << 15
LANES = 16
SMALLEST_NORMAL = 2.0**-126

_INT, _INT32, _INT16 = ir.IntType(64), ir.IntType(32), ir.IntType(16)
_FLOAT, _DOUBLE, _POINTER = ir.FloatType(), ir.DoubleType(), ir.PointerType()
_STORED_AS = {torch.float32: _FLOAT, torch.bfloat16: _INT16, torch.float16: ir.HalfType()}


class KernelCall(ctypes.Structure):
    """A kernel's one argument. Threads take blocks by counting `next_block` up."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "next_block",
            "block_count",
            "blocks",  # address of int64 [blocks, 3]: piece, first element, elements
            "addresses",  # of int64 [pieces, tensors], in the order of SlotWithState.tensors
            "factors",  # of float32 [pieces, 2]
            "coefficients",  # of float32 [coefficients]
            "sums",  # of float64 [blocks, 3]
        )
    ]


class Code(NamedTuple):
    run: Any
    # Owns the memory that `run` points into.
    engine: Any


class _Writer:
    """Writes `void run(KernelCall*)`. Once made, it stands inside the loop over blocks."""

    def __init__(self, types: Sequence[torch.dtype]) -> None:
        self.types = types
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_POINTER]), "run")
        self.builder = build = ir.IRBuilder(function.append_basic_block())
        self.job = function.args[0]
        self.next_block = function.append_basic_block()
        build.branch(self.next_block)
        build.position_at_end(self.next_block)
        self.block = build.atomic_rmw("add", self.job, _INT(1), "monotonic")
        with build.if_then(build.icmp_signed(">=", self.block, self.field("block_count"))):
            build.ret_void()
        self.piece, self.first, self.size = self.row("blocks", self.block, 3, _INT)
        addresses = self.row("addresses", self.piece, len(types), _INT)
        self.pointers = [build.inttoptr(address, _POINTER) for address in addresses]

    def at(self, pointer: Any, index: Any, kind: Any) -> Any:
        return self.builder.gep(pointer, [index], source_etype=kind)

    def field(self, name: str) -> Any:
        index = getattr(KernelCall, name).offset // 8
        return self.builder.load(self.at(self.job, _INT(index), _INT), typ=_INT)

    def cells(self, table: str, row: Any, width: int, kind: Any) -> list[Any]:
        build = self.builder
        start = self.at(
            build.inttoptr(self.field(table), _POINTER), build.mul(row, _INT(width)), kind
        )
        return [self.at(start, _INT(column), kind) for column in range(width)]

    def row(self, table: str, row: Any, width: int, kind: Any) -> list[Any]:
        return [self.builder.load(cell, typ=kind) for cell in self.cells(table, row, width, kind)]

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.builder.call(function, arguments)

    def math(self, name: str, value: Any) -> Any:
        return self.call(f"llvm.{name}.v{value.type.count}f32", value.type, value)

    def spread(self, scalar: Any, lanes: int) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
        first = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.builder.shuffle_vector(first, empty, _constant(_INT32, 0, lanes))

    def load(self, tensor: int, index: Any, lanes: int) -> Any:
        build, dtype = self.builder, self.types[tensor]
        kind, floats = _STORED_AS[dtype], ir.VectorType(_FLOAT, lanes)
        pointer = self.at(self.pointers[tensor], index, kind)
        value = build.load(pointer, typ=ir.VectorType(kind, lanes), align=dtype.itemsize)
        if dtype == torch.bfloat16:
            bits = build.zext(value, ir.VectorType(_INT32, lanes))
            return build.bitcast(build.shl(bits, _constant(_INT32, 16, lanes)), floats)
        return build.fpext(value, floats) if dtype == torch.float16 else value

    def store(self, tensor: int, index: Any, value: Any) -> None:
        build, dtype, lanes = self.builder, self.types[tensor], value.type.count
        kind = _STORED_AS[dtype]
        if dtype == torch.bfloat16:
            value = build.trunc(self._rounded_to_bf16(value), ir.VectorType(kind, lanes))
        elif dtype == torch.float16:
            value = build.fptrunc(value, ir.VectorType(kind, lanes))
        build.store(value, self.at(self.pointers[tensor], index, kind), align=dtype.itemsize)

    def _rounded_to_bf16(self, value: Any) -> Any:
        """To nearest, ties to even."""
        build, lanes = self.builder, value.type.count
        one, sixteen, half, nan = (_constant(_INT32, n, lanes) for n in (1, 16, 0x7FFF, 0x7FC0))
        bits = build.bitcast(value, one.type)
        odd = build.and_(build.lshr(bits, sixteen), one)
        rounded = build.lshr(build.add(bits, build.add(half, odd)), sixteen)
        return build.select(build.fcmp_unordered("uno", value, value), nan, rounded)

    def each_element(self, body: Callable[[Any, int], list[Any]], sum_count: int = 0) -> list[Any]:
        """Loop in vectors, then singly over the rest. Adds up the terms that `body` returns."""
        build = self.builder
        stop = build.add(self.first, self.size)
        index = self.first
        totals = [_DOUBLE(0.0)] * sum_count
        for lanes in (LANES, 1):
            before = build.block
            test, inside, after = (build.append_basic_block() for _ in range(3))
            build.branch(test)
            build.position_at_end(test)
            starts = [index, *[_constant(_DOUBLE, 0.0, lanes)] * sum_count]
            carried = [build.phi(start.type) for start in starts]
            index, *partial = carried
            following = build.add(index, _INT(lanes))
            build.cbranch(build.icmp_signed("<=", following, stop), inside, after)
            build.position_at_end(inside)
            added = [build.fadd(*pair) for pair in zip(partial, body(index, lanes), strict=True)]
            for phi, start, later in zip(carried, starts, [following, *added], strict=True):
                phi.add_incoming(start, before)
                phi.add_incoming(later, inside)
            build.branch(test)
            build.position_at_end(after)
            totals = [
                self.call(f"llvm.vector.reduce.fadd.v{lanes}f64", _DOUBLE, total, vector)
                for total, vector in zip(totals, partial, strict=True)
            ]
        return totals

    def compile(self) -> Code:
        self.builder.branch(self.next_block)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        if torch.float16 in self.types and features.get("f16c") is False:
            raise RuntimeError("this CPU has no fp16 conversion")
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
        )
        llvm.check_jit_execution()
        module = llvm.parse_assembly(str(self.module))
        module.verify()
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        return Code(signature(engine.get_function_address("run")), engine)


def _constant(kind: Any, number: float, lanes: int) -> Any:
    return ir.Constant(ir.VectorType(kind, lanes), [kind(number)] * lanes)


@functools.cache
def compile_sums(types: tuple[torch.dtype, ...], with_weights: bool) -> Code:
    """Each block's Kernel.sums, in fp64."""
    writer = _Writer(types)
    build = writer.builder

    def terms(index: Any, lanes: int) -> list[Any]:
        doubles = ir.VectorType(_DOUBLE, lanes)
        grad = build.fpext(writer.load(0, index, lanes), doubles)
        if not with_weights:
            return [build.fmul(grad, grad)]
        weight = build.fpext(writer.load(1, index, lanes), doubles)
        return [build.fmul(grad, grad), build.fmul(weight, weight), build.fmul(grad, weight)]

    totals = writer.each_element(terms, 3 if with_weights else 1)
    for total, cell in zip(totals, writer.cells("sums", writer.block, 3, _DOUBLE), strict=False):
        build.store(total, cell)
    return writer.compile()


@functools.cache
def compile_update(types: tuple[torch.dtype, ...], program: Program) -> Code:
    writer = _Writer(types)
    build = writer.builder
    scalars = writer.row("factors", writer.piece, 2, _FLOAT)
    scalars += writer.row("coefficients", _INT(0), len(program.coefficient_names), _FLOAT)
    operations: dict[str, Callable[..., Any]] = {
        "add": build.fadd,
        "sub": build.fsub,
        "mul": build.fmul,
        "div": build.fdiv,
        "sqrt": functools.partial(writer.math, "sqrt"),
        "abs": functools.partial(writer.math, "fabs"),
        "if_less": lambda a, b, yes, no: build.select(build.fcmp_ordered("<", a, b), yes, no),
    }
    read_count = 1 + len(program.results)

    def update(index: Any, lanes: int) -> list[Any]:
        grad, weight, *state = (writer.load(tensor, index, lanes) for tensor in range(read_count))
        of_grad, of_weight, *coefficients = (writer.spread(scalar, lanes) for scalar in scalars)
        grad = build.fadd(build.fmul(of_grad, grad), build.fmul(of_weight, weight))
        inputs = [grad, weight, *state, *coefficients]
        values: list[Any] = []
        for operation, operands in program.instructions:
            if operation == "input":
                values.append(inputs[operands[0]])
            elif operation == "constant":
                values.append(_constant(_FLOAT, operands[0], lanes))
            else:
                values.append(operations[operation](*(values[number] for number in operands)))
        weight, *state = (values[number] for number in program.results)
        writer.store(1, index, weight)
        tiny, zero = _constant(_FLOAT, SMALLEST_NORMAL, lanes), _constant(_FLOAT, 0.0, lanes)
        for tensor, value in enumerate(state, start=2):
            # A decaying moment would stay subnormal for ever, and those are slow on many CPUs.
            flushed = operations["if_less"](operations["abs"](value), tiny, zero, value)
            writer.store(tensor, index, flushed)
        if len(types) > read_count:
            writer.store(read_count, index, weight)
        return []

    writer.each_element(update)
    return writer.compile()
