"""Compiling one Triton launch for a GPU that need not be here, and reading the machine code."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import jax
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from jaxcp.kernels.gpu.launcher import Launch, Tiles, is_array

_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "int8": "i8", "bool": "i1"}
_MATRIX = {"tcgen05": r"UTC\w*MMA", "wgmma": "HGMMA", "mma": r"\bHMMA"}  # PTX's names, and the machine code's
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);")


class Compiled(NamedTuple):
    matrix: tuple[str, ...]  # the kinds of matrix instruction
    tma: bool
    registers: int  # of each thread
    spilled: int  # bytes of each thread's registers that go to memory
    spills_in_loop: int  # instructions that move those, in an innermost loop
    shared: int  # bytes
    tensor_memory: int  # columns, of the 512 that Blackwell has


def compile_launch(launch: Launch, tiles: Tiles, capability: int) -> Compiled:
    kernel = triton.compile(_source(launch, tiles), GPUTarget("cuda", capability, 32), tiles.options(capability))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", cubin.name]
        environment = {"NVDISASM_PATH": triton.knobs.nvidia.nvdisasm.path.rpartition("/")[0]}
        code = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", code).groups())
    matrix = tuple(name for name, pattern in _MATRIX.items() if re.search(pattern, code))
    memory = kernel.metadata.shared, kernel.metadata.tmem_size or 0
    return Compiled(matrix, "UTMA" in code, registers, stack, _spills_in_loops(code), *memory)


def _source(launch: Launch, tiles: Tiles) -> ASTSource:
    """As `jax-triton` specializes a program: arrays are aligned to 16 bytes, and a number that is 1 is a constant."""
    given = {**launch.arguments, **launch.updated, **launch.results, **tiles.sizes}
    signature, constants, attributes = {}, {}, {}

    def kind(x: Any) -> str:
        return f"*{_TYPES[x.dtype.name]}" if is_array(x) else "fp32" if isinstance(x, float) else "i32"

    for number, parameter in enumerate(launch.program.params):
        value = given.get(parameter.name, parameter.default)
        if parameter.is_constexpr or value is None or (isinstance(value, int) and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = jax.tree.map(kind, value)
        for path, leaf in jax.tree.leaves_with_path(value):
            if is_array(leaf):
                attributes[number, *(step.idx for step in path)] = [["tt.divisibility", 16]]
    return ASTSource(launch.program, signature, constants, attributes)


def _spills_in_loops(code: str) -> int:
    """A loop ends in a branch back. The short ones that wait for a barrier don't count as loops."""
    instructions = {int(address, 16): text for address, text in _INSTRUCTION.findall(code)}
    end = max(address for address, text in instructions.items() if "EXIT" in text)
    branches = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), at) for at, text in instructions.items() if at < end)
    loops = [(int(found[1], 16), at) for found, at in branches if found and int(found[1], 16) < at - 16 * 24]
    innermost = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    spills = [at for at, text in instructions.items() if re.search(r"\b(LDL|STL)\b", text)]
    return sum(any(first <= at <= last for first, last in innermost) for at in spills)
