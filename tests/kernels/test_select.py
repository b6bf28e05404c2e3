"""A described GPU stands in for a real one, and plain XLA kernels under other names for the GPU's."""

import json
import math
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import jax
import pytest

from benchmarks.gpu_parts.definitions import errors_by_definition
from jaxcp import UserError
from jaxcp.kernels import select
from jaxcp.kernels.attention import cudnn_calls
from jaxcp.kernels.attention.interface import Problem
from jaxcp.kernels.attention.mask import Ranges, all_ranges
from jaxcp.kernels.attention.triton import TritonKernel
from jaxcp.kernels.attention.workload import attention_workload
from jaxcp.kernels.attention.xla import XlaKernel
from jaxcp.kernels.experts.interface import Activation
from jaxcp.kernels.experts.workload import expert_workload
from jaxcp.kernels.gpu.launcher import Launcher
from jaxcp.kernels.gpu.tuning import fastest_tiles
from jaxcp.kernels.recurrence.workload import recurrence_workload
from jaxcp.kernels.trial import Trial, agree, fastest_first
from jaxcp.kernels.workload import TOLERANCE, Workload

PROBLEM = Problem(1, 64, 64, 4, 2, 16, 16, "bfloat16")


@dataclass(frozen=True)
class Named(XlaKernel):
    name: str = "triton"


class LosesAKey(Named):
    def backward(self, q, k, v, mask, *rest, **options):
        ranges = all_ranges(mask)[-1]
        return super().backward(q, k, v, Ranges(ranges.start + 1, ranges.end), *rest, **options)


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Returns the names of the kernels, the best first. `timed` lists those that were measured."""

    def on_gpu(name, *kernels, seconds=None, capability="9.0", problem=PROBLEM):
        def measure(_, kernel):
            on_gpu.timed.append(kernel.name)
            if isinstance(seconds[kernel.name], Exception):
                raise seconds[kernel.name]
            return seconds[kernel.name]

        gpu = SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability=capability)
        gpu.client = SimpleNamespace(platform_version="cuda 13")
        built = {kernel.name: kernel for kernel in (XlaKernel(), Named(), Named(name="cudnn"), *kernels)}
        monkeypatch.setattr(select, "is_described", lambda _: False)
        monkeypatch.setattr(select, "find_spec", lambda name: name == "jax_triton" or None)
        monkeypatch.setattr(select, "fastest_tiles", lambda *_: {})
        monkeypatch.setattr(cudnn_calls, "version", lambda: 92500)
        monkeypatch.setattr(select, "triton_kernel", lambda *_: built["triton"])
        monkeypatch.setattr(select, "build_kernel", lambda _, name, *__: built[name])
        monkeypatch.setattr(Workload, "seconds", measure)
        trials = select.try_attention(name, gpu, problem, tmp_path / "kernels")
        return [kernel.name for kernel in select.choose_kernels("attention", name, gpu, trials)]

    on_gpu.timed = []
    return on_gpu


def test_auto_takes_the_fastest_even_from_inside_jit_and_times_each_shape_once(choose, capsys):
    chosen, slow_cudnn = [], {"triton": 1.0, "cudnn": 2.0}
    jax.eval_shape(lambda: chosen.extend(choose("auto", seconds={"triton": 2.0, "cudnn": 1.0})))

    assert chosen == choose("auto", seconds=slow_cudnn) == ["cudnn", "triton", "xla"]
    assert choose.timed == ["triton", "cudnn"]
    assert choose("auto", seconds=slow_cudnn, problem=replace(PROBLEM, batch=2))[0] == "triton"
    assert capsys.readouterr().err == ""


def test_a_wrong_kernel_loses_however_fast_it_is(choose, capsys):
    assert choose("auto", LosesAKey(name="cudnn"), seconds={"triton": 2.0, "cudnn": 1.0}) == ["triton", "xla"]
    assert "cudnn attention kernel differs from the reference in dk" in capsys.readouterr().err
    with pytest.raises(UserError, match="differs from the reference in dk"):
        choose("cudnn", LosesAKey(name="cudnn"))


@pytest.mark.parametrize(("error", "warned"), [("RESOURCE_EXHAUSTED: no room", False), ("no execution plan", True)])
def test_a_kernel_that_fails_at_the_real_shapes_loses_and_is_tried_again_next_time(choose, capsys, error, warned):
    assert choose("auto", seconds={"triton": 2.0, "cudnn": RuntimeError(error)})[0] == "triton"
    assert (error in capsys.readouterr().err) == warned
    assert choose("auto", seconds={"triton": 2.0, "cudnn": 1.0})[0] == "cudnn"


def test_an_older_gpu_gets_triton_with_no_warning_and_no_timing(choose, capsys):
    assert choose("auto", capability="8.0") == ["triton", "xla"]
    assert (capsys.readouterr().err, choose.timed) == ("", [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"capability": "8.0"}, "could not run"),  # a CPU can't run it without the interpreter
        ({"capability": "7.5"}, "compute capability 8.0"),
        ({"capability": "gfx942"}, "NVIDIA"),
        ({"capability": "8.0", "problem": replace(PROBLEM, key_dim=1024)}, "1024"),
    ],
)
def test_no_fused_kernel_is_a_loud_warning_under_auto_and_an_error_by_name(choose, capsys, options, words):
    assert choose("auto", TritonKernel(Launcher()), **options) == ["xla"]
    assert words in capsys.readouterr().err
    with pytest.raises(UserError, match=words):
        choose("triton", TritonKernel(Launcher()), **options)


def test_processes_agree_on_the_kernel_whose_slowest_process_is_fastest():
    def times(triton, cudnn):
        return json.loads(json.dumps([Trial("triton", seconds=triton), cudnn]))

    quick, slow, full = (Trial("cudnn", seconds=seconds) for seconds in (1.0, 4.0, math.inf))

    assert fastest_first(agree([times(2.0, quick), times(3.0, quick)])) == ["cudnn", "triton"]
    assert fastest_first(agree([times(2.0, quick), times(3.0, slow)])) == ["triton", "cudnn"]
    assert fastest_first(agree([times(2.0, full), times(3.0, quick)])) == ["triton", "cudnn"]
    assert fastest_first(agree([times(2.0, quick), times(None, Trial("cudnn", "is wrong", True))])) == ["triton"]


def test_all_processes_take_the_tiles_of_the_first_and_each_kind_of_layer_keeps_its_own():
    first = [Trial("triton", seconds=1.0, tiles={"narrow": 1}), Trial("triton", tiles={"wide": 2})]
    slower = [Trial("triton", seconds=2.0, tiles={"narrow": 0}), Trial("triton", tiles={"wide": 0})]

    assert agree(json.loads(json.dumps([first, slower]))) == [
        Trial("triton", None, False, 2.0, {"narrow": 1, "wide": 2})
    ]


def test_tuning_finds_each_programs_fastest_tiles_that_fit_and_does_so_once(monkeypatch, tmp_path):
    costs, timed = {"attention_forward": [None, 1, 2], "attention_query_gradient": [1, 2, 3]}, []

    def seconds(_, kernel):
        timed.append(kernel)
        parts = [costs.get(key.partition(":")[0], [9, 8, 7])[number] for key, number in kernel.launch.tuned]
        if None in parts:
            raise jax.errors.JaxRuntimeError("Shared memory requested exceeds device resources")
        return sum(parts)

    monkeypatch.setattr(Workload, "seconds", seconds)
    tune = partial(fastest_tiles, TritonKernel, Launcher(), attention_workload(PROBLEM), tmp_path)

    (forward, forward_choice), (_, dq_choice), (key_gradients, last) = tune("one GPU").items()

    assert forward.startswith("attention_forward") and (forward_choice, dq_choice) == (1, 0)
    assert last == key_gradients.count(";")
    count = len(timed)
    assert tune("one GPU") and len(timed) == count and tune("another") and len(timed) == 2 * count


def test_without_jax_triton_a_gpu_is_told_what_to_install(choose, monkeypatch, tmp_path):
    monkeypatch.setattr(select, "find_spec", lambda _: None)
    gpu = SimpleNamespace(platform="gpu", device_kind="Some GPU", compute_capability="9.0")

    with pytest.raises(UserError, match="Install jaxcp with its extra"):
        select.try_attention("auto", gpu, PROBLEM, tmp_path)


@pytest.mark.parametrize("change", [{"ring": 4, "window": 24}, {"keys": 192, "value_dim": 8}])
def test_a_kernel_is_timed_at_the_shapes_that_it_will_meet(change):
    problem, met = replace(PROBLEM, **change), []

    class Spy(XlaKernel):
        def forward(self, q, k, v, *rest, window, into, rounded):
            met.append(Problem.of(q, k, v, window and window * problem.ring, problem.ring))
            return super().forward(q, k, v, *rest, into=into)

    assert attention_workload(problem).seconds(Spy()) > 0 and met == [problem]


@pytest.mark.parametrize(
    "workload",
    [
        attention_workload(replace(PROBLEM, dtype="float32")),
        expert_workload(Activation(limit=2.0), 4096, 4, 2, width=24, inner=11, bias=True, dtype="float32"),
        recurrence_workload(1, 64, 1, key_dim=8, value_dim=4, in_group=2, delta_rule=True, dtype="float32"),
    ],
    ids=lambda workload: workload.kind,
)
def test_the_kernel_that_a_gpus_check_compares_with_is_true_to_the_definition(workload):
    reference = select.build_kernel(workload.kind, "xla", SimpleNamespace(platform="gpu"))

    errors = errors_by_definition(workload, reference)

    assert all(error < TOLERANCE["float32"] / 10 for error in errors.values()), errors
