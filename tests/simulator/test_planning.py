"""Distributions, and a user's own GPU models."""

import math
import statistics
from itertools import pairwise

import pytest

from fakes.nvml.models import MODELS
from simulator.scenario.source import ScenarioError

POOL = "fleet: [{model: L4}]\npools: [{name: p}]\n"


def workload(keys, pods=3000):
    return POOL + f"workloads: [{{pool: p, pods: {pods}, {keys}}}]"


def test_exponential_gaps_have_their_mean_and_as_much_spread(plan_of):
    pods = plan_of(workload("start: 5, interval: {distribution: exponential, mean: 1m}")).pods
    gaps = [b.start - a.start for a, b in pairwise(pods)]
    assert pods[0].start == 5
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((60, 60), rel=0.08)


def test_uniform_lengths_fill_their_range(plan_of):
    lengths = [
        p.duration for p in plan_of(workload("duration: {distribution: Uniform, min: 10, max: 30}")).pods
    ]
    assert (min(lengths), *statistics.quantiles(lengths), max(lengths)) == pytest.approx(
        (10, 15, 20, 25, 30), abs=0.6
    )


def test_lognormal_lengths_have_their_median_and_sigma(plan_of):
    pods = plan_of(workload("duration: {distribution: lognormal, median: 10m, sigma: 0.5}")).pods
    logs = [math.log(pod.duration / 600) for pod in pods]
    assert (statistics.median(logs), statistics.stdev(logs)) == pytest.approx((0, 0.5), abs=0.04)


def test_draws_are_held_within_min_and_max(plan_of):
    pods = plan_of(workload("duration: {distribution: lognormal, median: 60, min: 30, max: 90}", 200)).pods
    assert (min(pod.duration for pod in pods), max(pod.duration for pod in pods)) == (30, 90)


def test_draws_follow_the_seed_and_stay_when_something_else_changes(plan_of):
    def starts(more, seed):
        keys = "interval: {distribution: exponential, mean: 9}" + more
        return [pod.start for pod in plan_of(workload(keys, 20), seed).pods]

    assert starts("", 1) == starts(", duration: {distribution: uniform, max: 9}", 1) != starts("", 2)


def test_an_own_model_is_selected_by_its_product_and_cut_by_its_own_memory(run):
    report = run("""
models: [{name: H20, product: NVIDIA H20, memoryGiB: 96, migLike: h100-80gb}, {name: Old}]
fleet: [{model: h20, gpusPerNode: 2}, {model: Old, gpusPerNode: 1}]
pools:
  - name: mig
    gpus: 2
    resource: {unit: MIG, migProfile: 3g.48gb}
    deviceSelector: {include: {products: [NVIDIA H20]}}
  - {name: old, model: Old, gpus: 1, deviceSelector: {include: {migCapable: false}}}
workloads: [{pool: "*", pods: 4}]
""")
    assert report.ok and {name: pool.used for name, pool in report.pools.items()} == {"mig": 4, "old": 1}


@pytest.mark.parametrize(("name", "gib"), [("A100-40GB", 40), ("H200", 141), ("B200", 180)])
def test_profiles_are_named_as_nvidia_names_them(plan_of, name, gib):
    plan = plan_of(f"models: [{{name: X, memoryGiB: {gib}, migLike: A100-80GB}}]\nfleet: [{{model: X}}]")
    assert plan.nodes[0].machine().gpus[0].model.profiles == MODELS[name].profiles


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (workload("interval: {mean: 1}"), "interval: needs `distribution`, with one of exponential, uniform"),
        (workload("interval: {distribution: exponential}"), "the key 'mean' is required"),
        (workload("duration: {distribution: uniform, mean: 1}"), "unknown key 'mean'"),
        (workload("duration: {distribution: uniform, min: 2, max: 1}"), "duration.min: is above `max`"),
        (workload("duration: [1]"), "duration: must be a single value"),
        (workload("interval: {distribution: exponential, mean: 9d}"), "past the limit of 366 days"),
        (POOL + "models: [{name: l4}]", "models[0].name: there is a model 'l4' already"),
        (POOL + "models: [{name: X, migLike: T4}]", "models[0].migLike: "),
        (POOL + "models: [{name: X, migLike: H200, memoryGiB: 4}]", "memoryGiB: must be at least 8"),
    ],
)
def test_a_bad_distribution_or_model_names_the_cause(plan_of, content, expected):
    with pytest.raises(ScenarioError) as error:
        plan_of(content)
    assert expected in str(error.value)
