"""A plan in words."""

from collections.abc import Iterator

from jaxcp.commands.plan.estimate import Plan
from jaxcp.engine.styles import SHORT_DOCUMENT
from jaxcp.formatting import amount
from jaxcp.runtime.memory import gigabytes


def describe_plan(plan: Plan) -> Iterator[str]:
    yield f"memory     {gigabytes(plan.bytes_per_device)} on each device, of {gigabytes(plan.device_capacity)}"
    yield from (f"             {kind:<20}{gigabytes(size):>12}" for kind, size in plan.bytes_by_kind.items())
    if plan.sampling:
        yield f"sampling   {gigabytes(sum(plan.sampling.values()))} on each device"
        yield from (f"             {kind:<20}{gigabytes(size):>12}" for kind, size in plan.sampling.items())
    yield f"recompute  {amount(plan.recomputed_layers, 'layer')} in the backward pass"
    limit = "" if plan.host_capacity is None else f", of {gigabytes(plan.host_capacity)}"
    yield f"host       {gigabytes(plan.host_bytes)} of offloaded activations on each host{limit}"
    yield f"compute    {plan.flops_per_step:.3g} FLOPs a step, if each row is one document"
    if vision := plan.tower:
        yield (
            f"images     on {vision['image_tokens']:,} tokens of each row, the busiest device's vision encoder takes "
            f"{vision['flops_per_device']:.3g} FLOPs and {gigabytes(vision['activation_bytes'])} of activations"
        )
    yield f"traffic    {gigabytes(sum(plan.traffic_bytes.values()))} through each device's collectives in a step"
    yield from (f"             {kind:<20}{gigabytes(size):>12}" for kind, size in plan.traffic_bytes.items())
    if plan.overlapped_traffic is not None:
        yield f"           {plan.overlapped_traffic:.0%} of it has matrix work scheduled between its start and its end"
    if plan.recommended_style:
        yield f"style      mesh.cp_style={plan.recommended_style} is recommended. Each adds to a step, by estimate:"
        yield f"{'one document a row':>41}{f'documents of {SHORT_DOCUMENT:,}':>22}"
    for style, (long, short) in plan.style_overheads.items():
        yield f"             {style:<10}{long:>16.2f} s{short:>20.2f} s"


def verdict(plan: Plan) -> str:
    if plan.fits:
        unchecked = plan.host_bytes and plan.host_capacity is None
        return "It fits" + (", if the host has that memory (--host-gb checks it)." if unchecked else ".")
    if plan.suggestion:
        return f"It does not fit. It does with: {' '.join(plan.suggestion)}"
    return "It does not fit, and no setting tried makes it. Lower data.seq_len, or plan for more devices with --gpu."
