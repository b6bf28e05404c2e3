from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from jaxcp import UserError
from jaxcp.loop.distributed import DistributedContext
from jaxcp.runtime.cluster import Cluster

# The form that GPU programs have from jax 0.12.1 on. The two gathers differ only in their peers.
WRAPPED = """
%over_cp (x: f32[4]) -> f32[8] {{
  ROOT %a = f32[8]{{0}} all-gather(%x), channel_id=1, replica_groups=mesh['cp'=2,'tp'=2] {{'cp'}}, dimensions={{0}}
}}
%over_tp (x: f32[4]) -> f32[8] {{
  ROOT %b = f32[8]{{0}} all-gather(%x), channel_id=1, replica_groups=mesh['cp'=2,'tp'=2] {{'tp'}}, dimensions={{0}}
}}
%layer (x: f32[4]) -> f32[4] {{
  %first = ((f32[4]{{0}}), f32[8]{{0}}) async-start(%x), calls=%over_{0}
  %other = f32[4]{{0}} {2}(%x)
  %second = ((f32[4]{{0}}), f32[8]{{0}}) async-start(%x), calls=%over_{1}
}}
%more (x: f32[4]) -> pred[] {{
}}
ENTRY %main (x: f32[4]) -> f32[4] {{
  ROOT %layers = f32[4]{{0}} while(%x), condition=%more, body=%layer
}}
"""


def compare(ours, theirs):
    """The peer goes first, and its facts are replayed."""
    cluster, sent = Cluster(), []
    cluster.count = 2

    def gather(value):
        sent.append(value)
        return [sent[0], value]

    cluster.gather = gather
    for fields in (theirs, ours):
        program = SimpleNamespace(as_text=lambda fields=fields: WRAPPED.format(*fields))
        DistributedContext(cluster, None, None).require_same_collectives(program, "the step")


def test_processes_stop_if_they_would_start_collectives_in_different_orders_and_only_then(monkeypatch):
    monkeypatch.setattr(Cluster, "together", lambda _: nullcontext())

    compare(("cp", "tp", "negate"), ("cp", "tp", "copy"))
    with pytest.raises(UserError, match="the order of the collectives in the step"):
        compare(("cp", "tp", "negate"), ("tp", "cp", "negate"))
