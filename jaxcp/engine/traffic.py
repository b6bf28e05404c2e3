"""The bytes that pass through a compiled program's collectives, read from its HLO."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from jaxcp.cp.experts import OVERFLOW
from jaxcp.engine.step import NEEDED_MICROBATCHES

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
_ALL_CALLED = re.compile(r"\b(?:condition|body|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")
_PEERS = re.compile(r"\b(?:channel_id|replica_groups|source_target_pairs)=.*?(?=, \w+=|$)")
_MATRIX_WORK = re.compile(r' dot\(|custom_call_target="(__cublas|__cudnn|triton_kernel_call|__gpu\$xla.gpu.triton)')
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

Computation = list[tuple[str, str, str, str, str]]  # (name, shape, operation, operands, the whole line)


def computations(hlo: str) -> dict[str, Computation]:
    """Each computation's instructions, in the order in which they run. The entry is under `ENTRY`."""
    found: dict[str, Computation] = {}
    current: Computation = []
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            current = found["ENTRY" if header[1] else header[2]] = []
        elif instruction := _INSTRUCTION.match(line):
            current.append((instruction[1], instruction[2], instruction[3], instruction[4], line))
    return found


class Transfer(NamedTuple):
    kind: str
    size: int  # the larger of the bytes that a device puts in and gets out, over all turns of its loops
    overlapped: bool  # matrix work is scheduled between its start and its end


def transfers(hlo: str, open_loop_trips: int = 1, microbatches: int = 1) -> list[Transfer]:
    """The program's collectives. A loop whose length depends on the data is taken to run `open_loop_trips` times.

    The routing is taken to be even, so that expert parallelism has no overflow.
    """
    program = computations(hlo)

    @cache
    def has_matrix_work(line: str) -> bool:
        called = (each for name in _CALLED.findall(line) for *_, each in program[name])
        return bool(_MATRIX_WORK.search(line)) or any(map(has_matrix_work, called))

    def overlapped(body: Computation, start: int) -> bool:
        """For one that runs asynchronously, until the instruction that takes its result."""
        name = f"%{body[start][0]}"
        end = next(place for place in range(start + 1, len(body)) if name in re.findall(r"%[\w.-]+", body[place][3]))
        return any(has_matrix_work(line) for *_, line in body[start + 1 : end])

    def within(name: str) -> Iterator[Transfer]:
        body = program[name]
        sizes = {instruction: _bytes(shape) for instruction, shape, *_ in body}
        for place, (instruction, _, operation, operands, line) in enumerate(body):
            if kind := re.fullmatch(f"({_KINDS})(-start)?", operation):
                given = sum(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))
                result = sizes[instruction] - given if kind[2] else sizes[instruction]  # a start's repeats its operands
                size = result if kind[1] == "all-gather" else given
                yield Transfer(kind[1], size, bool(kind[2]) and overlapped(body, place))
            elif operation in ("while", "call", "fusion", "async-start") and (called := _CALLED.search(line)):
                known = _TRIPS.search(line)
                assumed = microbatches if f'{NEEDED_MICROBATCHES}/while"' in line else open_loop_trips
                trips = 1 if operation != "while" else int(known[1]) if known else assumed
                trips *= operation != "while" or bool(known) or OVERFLOW not in line
                for each in within(called[1]):
                    hidden = each.overlapped or (operation == "async-start" and overlapped(body, place))
                    yield Transfer(each.kind, each.size * trips, hidden)

    return list(within("ENTRY"))


def traffic(moved: Iterable[Transfer]) -> dict[str, int]:
    """The bytes of each kind of collective."""
    total: Counter[str] = Counter()
    for transfer in moved:
        total[transfer.kind] += transfer.size
    return dict(sorted(total.items()))


def overlapped_share(moved: Sequence[Transfer]) -> float | None:
    total = sum(transfer.size for transfer in moved)
    return sum(transfer.size for transfer in moved if transfer.overlapped) / total if total else None


def order_of_collectives(hlo: str) -> str:
    """A digest of their kinds, sizes and peers, in the order in which the program starts them.

    From jax 0.12.1 on, a GPU's collective is alone in a computation of its own, so the calls have to be followed.
    """
    program = computations(hlo)

    @cache
    def order(name: str) -> list[object]:
        found: list[object] = []
        for _, shape, operation, _, line in program[name]:
            if re.fullmatch(f"(ragged-)?({_KINDS})(-start)?", operation):
                found.append((operation, _bytes(shape), _PEERS.findall(line)))
            elif operation in ("while", "conditional", "call", "fusion", "async-start"):
                called = re.findall(r"%([\w.-]+)", " ".join(_ALL_CALLED.findall(line)))
                found += filter(None, map(order, called))
        return found

    return hashlib.sha256(repr(order("ENTRY")).encode()).hexdigest()[:16]


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return (
        sum(int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) for bits, sizes in arrays) // 8
    )
