"""The cases, their verdicts as the real handlers give them, and what is made of a run."""

import asyncio
import base64
import json
import random
from contextlib import asynccontextmanager

import msgspec
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from fakes.apiserver.admission import User
from fakes.apiserver.dra import DraSupport
from fakes.apiserver.server import ApiServer
from gpuplane.admission.webhook import Webhook
from gpuplane.api import names
from gpuplane.api.core import NAMESPACE
from gpuplane.api.pool import PoolRef
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from gpuplane.operate.errors import BadInput
from gpuplane.tasks import TaskScope
from simulator.loadtest import staging
from simulator.loadtest.cases import Suite, Target, read_suite
from simulator.loadtest.checking import Examiner
from simulator.loadtest.cluster import read_snapshot
from simulator.loadtest.mix import build_cases, left_out
from simulator.loadtest.result import summarise
from simulator.loadtest.tally import Load, PathTally, Tally
from simulator.loadtest.tenants import populate
from tests.support import manifests


@asynccontextmanager
async def cluster_of(pools):
    clock = Clock()
    client = Client(ApiServer(clock=clock, rng=random.Random(0)).connect(User("admin")), clock=clock)
    await populate(client, pools)
    webhook = Webhook(client=client)
    async with TaskScope() as scope:
        scope.spawn(webhook.run())
        await webhook.wait_ready()
        yield client, webhook


async def cases_in(client, seed=0, count=100):
    return build_cases(await read_snapshot(client), seed=seed, taint_key=names.DEFAULT_TAINT_KEY, count=count)


async def faults(webhook, cases):
    found = [Examiner(case).fault("u", await webhook.review(case.path, case.body("u"))) for case in cases]
    return [fault for fault in found if fault]


async def test_the_mix_shows_every_rule_reaches_every_pool_and_agrees_with_the_handlers():
    async with cluster_of(100) as (client, webhook):
        cases = await cases_in(client, count=400)
        assert left_out(cases) == await faults(webhook, cases) == []
        new = [case for case in cases if case.rule == "new Pod"]
        assert len({case.expected.labels[names.POOL_LABEL] for case in new}) == 90
        assert all(
            2700 < len(msgspec.json.encode(json.loads(case.body("u"))["request"]["object"])) < 3300
            for case in new
        )
        assert await cases_in(client) == await cases_in(client) != await cases_in(client, seed=1)


ODD_POOLS = [
    {"scheduling": {"taintsEnabled": False, "taints": [{"key": "k"}]}},
    {
        "scheduling": {
            "taints": [{"key": "k"}, {"key": "k", "value": ""}, {"key": "j", "effect": "PreferNoSchedule"}]
        }
    },
    {"scheduling": {"strategy": "BinPack", "topologyKey": "rack", "schedulerName": "default-scheduler"}},
    {
        "deviceSelector": {
            "include": {"pciVendors": ["10DE"], "products": []},
            "exclude": {"migCapable": False},
        }
    },
    {"deviceSelector": {"include": {"inventoryIDs": ["a"]}}, "profile": "1g.6gb"},
]


@pytest.mark.parametrize("spec", ODD_POOLS)
@pytest.mark.parametrize("enabled", [True, False])
async def test_a_cluster_of_one_pool_gives_right_cases_and_names_what_it_cannot_show(spec, enabled):
    async with cluster_of(0) as (client, webhook):
        await client.create(NAMESPACE, manifests.namespace("team", enabled=enabled))
        await client.create(PoolRef("p").kind, manifests.pool("p", **spec))
        await asyncio.sleep(1)
        cases = await cases_in(client, count=30)
        assert await faults(webhook, cases) == []
        assert "good Pod" in left_out(cases) and ("new Pod" in left_out(cases)) != enabled


@pytest.mark.parametrize("support", DraSupport)
async def test_a_cluster_with_all_three_backends_gives_right_cases(cluster, support):
    cluster.world.server.support_dra(support)
    cluster.check_at_end = False
    for backend, slices in (("DevicePlugin", 40), ("HAMi", 40), ("DRA", 40), ("DRA", 4)):
        name = f"{backend.lower()}-{slices}"
        await cluster.add_node(name, gpus=1)
        await cluster.add_pool(name, backend=backend, slices=slices)
        await cluster.assign(name, 0, node=name)
    await cluster.add_pool("empty", backend="DRA")
    webhook = Webhook(client=cluster.client)
    cluster.world.scope.spawn(webhook.run())
    await webhook.wait_ready()
    cases = await cases_in(cluster.client, count=200)
    assert await faults(webhook, cases) == []
    limits = {case.expected.denial[1] for case in cases if case.rule == "more than the pool has"}
    assert limits == {f"request at most {most}," for most in (4, 32, 40)}


async def test_a_cluster_with_no_pools_is_refused():
    async with cluster_of(0) as (client, _):
        with pytest.raises(BadInput, match="no pools"):
            await staging.survey(client)


def repatched(change):
    return lambda r: r.update(
        patch=base64.b64encode(json.dumps(change(json.loads(base64.b64decode(r["patch"])))).encode()).decode()
    )


@pytest.mark.parametrize(
    ("rule", "tamper", "said"),
    [
        ("good Pod", lambda r: r.update(uid="other"), "uid"),
        ("good Pod", lambda r: r.update(allowed=False), "should be admitted"),
        ("good Pod", lambda r: r.pop("allowed"), "no AdmissionReview"),
        ("good Pod", lambda r: r.update(warnings=["w"]), "not due"),
        ("pool with no GPUs", lambda r: r.pop("warnings"), "no warning says"),
        ("two pools", lambda r: r.update(allowed=True), "should be denied"),
        ("two pools", lambda r: r["status"].update(message="no"), "without saying"),
        ("new Pod", lambda r: r.pop("patch"), "is absent"),
        ("new Pod", lambda r: r.pop("patchType"), "patchType"),
        ("new Pod", repatched(lambda ops: ops[:2]), "tolerations"),
        ("new Pod", repatched(lambda ops: [*ops, {"op": "remove", "path": "/spec/volumes"}]), "volumes"),
        ("new Pod", repatched(lambda ops: [{"op": "remove", "path": "/a/b"}]), "cannot be applied"),
    ],
)
async def test_a_wrong_answer_is_found_even_after_a_right_one(rule, tamper, said):
    async with cluster_of(10) as (client, webhook):
        case = next(case for case in await cases_in(client, count=1) if case.rule == rule)
        examiner, right = Examiner(case), await webhook.review(case.path, case.body("u"))
        answer = json.loads(right)
        tamper(answer["response"])
        assert examiner.fault("u", right) is None
        assert said in examiner.fault("u", json.dumps(answer).encode())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    async with cluster_of(10) as (client, webhook):
        suite, authority = Suite(Target("u", "a", "n"), await cases_in(client, count=1)), trustme.CA()
        text, pem = (
            msgspec.json.format(msgspec.json.encode(suite)).decode(),
            authority.cert_pem.bytes().decode(),
        )
        (tmp_path / "cases").write_text(text, encoding, newline="\r\n")
        (tmp_path / "ca").write_text(
            f"Ours\n{authority.private_key_pem.bytes().decode()}{pem}", encoding, newline="\r\n"
        )
        assert await faults(webhook, read_suite(tmp_path / "cases").cases) == []
        assert staging.read_authority(tmp_path / "ca") == pem
        with pytest.raises(ValueError, match="not a file of cases"):
            read_suite(tmp_path / "ca")


@given(st.lists(st.floats(0.1, 10_000), min_size=1), st.sampled_from([50, 95, 99]))
def test_a_percentile_is_the_nearest_rank_to_three_digits(latencies, percent):
    tally = PathTally()
    for latency in latencies:
        tally.time(latency)
    rank = -(-len(latencies) * percent // 100)
    assert tally.percentile(percent) == pytest.approx(sorted(latencies)[rank - 1], rel=0.006)


@pytest.mark.parametrize(
    ("rate", "cpu", "queued", "server", "bottleneck", "reached"),
    [
        (None, 9.5, 0, 3, "generator", None),
        (500, 5, 4.5, None, "generator", False),
        (None, 5, 0, 9.5, "webhook", None),
        (500, 2, 0, None, "users", False),
        (100, 2, 0, 1, None, True),
    ],
)
def test_the_bottleneck_is_whatever_had_no_time_to_spare(rate, cpu, queued, server, bottleneck, reached):
    tally = Tally({"/p": PathTally({500: 1000})}, {}, [], 10, cpu, queued, server)
    result = summarise(tally, Load("", "", 4, rate, 10, None), url="", pools=1, seed=0)
    assert (result.bottleneck, result.rate_reached, result.overall.per_second) == (bottleneck, reached, 100)
