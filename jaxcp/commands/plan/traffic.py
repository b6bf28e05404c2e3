"""The bytes that pass through a compiled program's collectives, read from its HLO."""

import hashlib
import math
import re
from collections import Counter
from functools import cache

_KINDS = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:,|$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|to_apply)=%([\w.-]+)")
_ALL_CALLED = re.compile(r"\b(?:condition|body|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")
_PEERS = re.compile(r"\b(?:channel_id|replica_groups|source_target_pairs)=.*?(?=, \w+=|$)")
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


def traffic(hlo: str, open_loop_trips: int) -> dict[str, int]:
    """For each kind of collective, what one device puts in or gets out in a run of the program, whichever is larger.

    A loop whose length depends on the data is taken to run `open_loop_trips` times.
    """
    program = computations(hlo)

    def total(name: str) -> Counter[str]:
        sizes = {instruction: _bytes(shape) for instruction, shape, *_ in program[name]}
        moved: Counter[str] = Counter()
        for instruction, _, operation, operands, line in program[name]:
            if kind := re.fullmatch(f"({_KINDS})(-start)?", operation):
                given = sum(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))
                result = sizes[instruction] - given if kind[2] else sizes[instruction]  # a start's repeats its operands
                moved[kind[1]] += result if kind[1] == "all-gather" else given
            elif operation in ("while", "call", "fusion", "async-start") and (called := _CALLED.search(line)):
                known = _TRIPS.search(line)
                trips = 1 if operation != "while" else int(known[1]) if known else open_loop_trips
                moved.update({kind: size * trips for kind, size in total(called[1]).items()})
        return moved

    return dict(sorted(total("ENTRY").items()))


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
