"""The invariants under faults can fail: each test plants one bug, and expects the run to name it."""

import pytest

from agent.health.ledger import FaultLedger
from agent.offers import Offers
from agent.reporter import Reporter
from gpuplane.admission.webhook import Webhook
from gpuplane.api.core import POD
from gpuplane.api.node_state import Report
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.context import Context
from gpuplane.controllers.usage import Usage
from gpuplane.kube.errors import ApiError, Gone
from gpuplane.kube.informer import Informer
from gpuplane.kube.leader import LeaderElector
from gpuplane.tasks import forever
from simulator.faults import administrator, director

FLEET = """
settings: {leaseSeconds: 60}
fleet: [{model: H100-80GB, gpusPerNode: 2}]
pools: [{name: one, gpus: 1}, {name: two, gpus: 1}]
"""


@pytest.fixture
def violations(run):
    def violations(faults, workloads=""):
        return "\n".join(run(f"{FLEET}workloads: [{workloads}]\nfaults: [{faults}]").violations)

    return violations


def test_a_container_that_starts_on_a_faulted_gpu_is_caught(violations, monkeypatch):
    serving = Offers._serving
    monkeypatch.setattr(Offers, "_serving", lambda *arguments: serving(*arguments)._replace(healthy=True))
    found = violations("{kind: xid, pool: one, for: 20}", "{pool: one, start: 10}")
    assert "started on GPU 0000:1a:00.0 of node-00000, which had been faulted for 10.0 s" in found


@pytest.mark.parametrize("no_excuse", ["", ", {kind: apiErrors, for: 90, components: [webhook]}"])
def test_a_container_that_starts_on_a_withdrawn_gpu_is_caught(violations, monkeypatch, no_excuse):
    monkeypatch.setattr(Offers, "follow", lambda *_: {})
    monkeypatch.setattr(
        "agent.configurator.Configurator._needs_work",
        lambda self, gpu, wish: wish.target and gpu.hardware.uuid not in self._offers.served,
    )
    found = violations("{kind: reassign, pool: one, for: 100}" + no_excuse, "{pool: one, start: 50}")
    assert "which had been withdrawn from cluster.gpu.deckhouse.io/one for 50.0 s" in found


def test_a_total_that_follows_health_is_caught_though_it_comes_back(violations, monkeypatch):
    members = Cache.members
    monkeypatch.setattr(
        Cache, "members", lambda *a: type(members(*a))({k: n for k, n in members(*a).items() if not k[1]})
    )
    assert "the total of pool one went from 1 to 0" in violations("{kind: xid, pool: one, for: 10}")


def test_a_leader_that_works_on_without_the_lease_is_caught(violations, monkeypatch):
    keep = LeaderElector._keep

    async def never_give_up(*arguments):
        try:
            await keep(*arguments)
        except Exception:
            await forever()

    monkeypatch.setattr(LeaderElector, "_keep", never_give_up)
    found = violations("{kind: leaderPartition, for: 100, lateWrites: true}", "{pool: one, start: 90}")
    assert "two leaders: controller-0 wrote to clustergpupools while the Lease was controller-1's" in found


def test_a_late_write_that_undoes_the_new_leaders_is_caught(violations, monkeypatch):
    async def patch_blindly(self, pool, **status):
        await self.client.patch(pool.ref.kind, pool.ref.name, {"status": status}, subresource="status")

    monkeypatch.setattr(Context, "patch_pool_status", patch_blindly)
    found = violations("{kind: leaderPartition, for: 100, lateWrites: true}", "{pool: one, start: 5}")
    assert "a late write of the deposed controller-0 replaced a newer one of clustergpupools one" in found


def test_an_agent_that_clears_its_node_of_pods_as_it_starts_is_caught(violations, monkeypatch):
    async def clear_node(self):
        await self._state.wait_synced()
        for pod in await self._client.list(POD):
            await self._client.delete(POD, pod.metadata.name, pod.metadata.namespace)

    monkeypatch.setattr(Reporter, "wait_synced", clear_node)
    found = violations("{kind: agentCrash, at: 10}", "{pool: one}")
    assert "Pod default/job-0 was running on node-00000, and was ended though no fault struck it" in found


def test_a_restart_that_counts_as_a_repair_is_caught(violations, monkeypatch):
    start = FaultLedger.__init__
    monkeypatch.setattr(FaultLedger, "__init__", lambda self, _, __, xids: start(self, Report(), (), xids))
    found = violations("{kind: xid}, {kind: agentCrash, at: 10}")
    assert "no recovery from agentCrash of node-00000" in found
    assert "is Assigned, but the GPU has failed and nobody has repaired it" in found


def test_a_recheck_that_clears_nothing_is_never_a_recovery(run, monkeypatch):
    monkeypatch.setattr(FaultLedger, "recheck", lambda *_, **__: None)
    report = run(FLEET + "faults: [{kind: xid, for: 10}]\nexpect: {recovery: 1d}")
    assert report.faults[0].recovery_seconds is None
    assert [(result.measured, result.met) for result in report.expectations] == [(None, False)]


def test_a_webhook_that_never_comes_back_ends_the_run(violations, monkeypatch):
    def first_only(self):
        monkeypatch.setattr(Webhook, "wait_ready", lambda _: forever())
        return ready(self)

    ready = Webhook.wait_ready
    monkeypatch.setattr(Webhook, "wait_ready", first_only)
    monkeypatch.setattr(administrator, "PATIENCE_SECONDS", 60)
    assert "still cannot be made" in violations("{kind: webhookOutage, for: 5}, {kind: poolChurn, at: 1}")


def test_a_cache_that_does_not_list_again_after_compaction_is_caught(violations, monkeypatch):
    watch = Informer._watch

    async def hide_gone(*arguments):
        try:
            await watch(*arguments)
        except Gone as error:
            raise ApiError(500, "", "") from error

    monkeypatch.setattr(Informer, "_watch", hide_gone)
    found = violations("{kind: watchDrop, compact: true, components: [agent]}")
    assert "no recovery from watchDrop of agent" in found and "does not watch" in found


@pytest.mark.parametrize("whole_check_gpus", [2, 1])
def test_a_wrong_state_that_a_later_fault_mends_is_caught_at_a_quiet_moment(
    violations, monkeypatch, whole_check_gpus
):
    def miss_endings(self, old, new):
        if not (new and new.status.finished):
            on_pod(self, old, new)

    on_pod = Usage._on_pod
    monkeypatch.setattr(Usage, "_on_pod", miss_endings)
    monkeypatch.setattr(director, "WHOLE_CHECK_GPUS", whole_check_gpus)
    found = violations(
        "{kind: kubeletRestart}, {kind: leaderCrash, at: 5m}", "{pool: one, start: 5, duration: 9}"
    )
    assert "with all quiet: pool one shows" in found and "\n" not in found
