"""Anything, at any moment: `Watch` never objects, and in the end all converges.

For a long run, name more seeds: GPUPLANE_SEEDS=100-160. Each is good for ten histories.
"""

import os
import sys

import hypothesis
import pynvml
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.agent.stateful.ending import converge
from tests.agent.stateful.process import CHANGES
from tests.agent.stateful.rig import CARDS, LAYOUTS, POOLS, Rig

FIRST_SEED, _, LAST_SEED = os.environ.get("GPUPLANE_SEEDS", "1-4").partition("-")


def among(*values):
    return st.sampled_from(values)


slots = among(*range(len(CARDS)))
pools = among(*POOLS)
shapes = among("app", "init", "sidecar", "init+app", "init+sidecar+app")
# A change reaches the hardware after about 0.5 s, and a change of mode then takes 1.5 s.
pauses = among(0, 0, 0.01, 0.15, 0.45, 0.6, 1.2, 2.2, 5, 12, 20)
downs = among(0.01, 1, 8, 40)
backends = among("DevicePlugin", "DRA", "HAMi")
mostly = among(True, True, False)
codes = among(*sorted(code for name, code in vars(pynvml).items() if name.startswith("NVML_ERROR_")))
calls = st.tuples(st.integers(0, 150), st.just(())) | st.tuples(st.integers(0, 6), st.just(CHANGES))
# An idle agent makes no call, so a trap comes with some work for it.
moves = st.tuples(slots, among(*POOLS, None), pauses)


class History(RuleBasedStateMachine):
    def __init__(self, backend="DevicePlugin"):
        super().__init__()
        self.rig = Rig(backend=backend)

    def teardown(self):
        with self.rig:
            if sys.exception() is None:
                converge(self.rig)

    @initialize(members=st.tuples(*[among(*POOLS, None)] * len(CARDS)), shape=shapes, stable=st.booleans())
    def begin_in_service(self, members, shape, stable):
        self.rig.machine.stable_mig_uuids = stable
        for slot, pool in enumerate(members):
            self.rig.assign(slot, pool)
        self.rig.wait(8)
        for pool in filter(None, members):
            self.rig.start_pod(pool, 1, shape)
        self.rig.wait(0.1)

    @invariant()
    def an_application_xid_is_no_fault(self):
        for slot in range(len(CARDS)):
            faults = self.rig.cluster.device(slot).status.faults or ()
            assert not any(fault.xid in (13, 94) for fault in faults)

    @rule(slot=slots, pool=among(*POOLS, None), then=pauses)
    def assign(self, slot, pool, then):
        self.rig.assign(slot, pool)
        self.rig.wait(then)

    @rule(slot=slots, route=st.lists(st.tuples(pools, shapes, pauses), min_size=1, max_size=3))
    def move_with_pods_waiting(self, slot, route):
        for pool, shape, then in route:
            self.rig.assign(slot, pool)
            self.rig.start_pod(pool, 1, shape, 20)
            self.rig.wait(then)

    @rule(name=pools, layout=among(*LAYOUTS, None), then=pauses)
    def set_pool(self, name, layout, then):
        self.rig.set_pool(name, layout)
        self.rig.wait(then)

    @rule(slot=slots, mark=among("cordon", "ignore"), on=st.booleans(), then=pauses)
    def mark(self, slot, mark, on, then):
        getattr(self.rig, mark)(slot, on)
        self.rig.wait(then)

    @rule(slot=slots, then=pauses)
    def recheck(self, slot, then):
        self.rig.recheck(slot)
        self.rig.wait(then)

    @rule(pool=pools, units=among(1, 1, 2, 3), shape=shapes, seconds=among(None, 1, 20), then=pauses)
    def start_pod(self, pool, units, shape, seconds, then):
        self.rig.start_pod(pool, units, shape, seconds)
        self.rig.wait(then)

    @rule(every=among(1, 2), then=pauses)
    def end_pods(self, every, then):
        self.rig.end_pods(every)
        self.rig.wait(then)

    @rule(slot=slots, xid=among(119, 95, 48, 13, 94), instance=among(None, 0, 1), then=pauses)
    def raise_xid(self, slot, xid, instance, then):
        self.rig.raise_xid(slot, xid, instance)
        self.rig.wait(then)

    @rule(slot=slots, moved=slots, instance=among(0, 1, None), pool=pools, then=pauses)
    def raise_xid_during_a_move(self, slot, moved, instance, pool, then):
        """A change of mode makes for the longest pass, so the move is one that needs it."""
        self.rig.end_pods()
        self.assign(moved, "card" if self.rig.slots[moved].mig_enabled else "mig", 0.7)
        self.raise_xid(slot, 119, instance, 1.2)
        self.assign(slot, pool, then)

    @rule(slot=slots, how=among("raise_double_bit_error", "lose"), then=pauses)
    def damage(self, slot, how, then):
        getattr(self.rig, how)(slot)
        self.rig.wait(then)

    @rule(down=downs, slot=st.none() | slots, card=among("H100-80GB", "A100-80GB", "L4", None), then=pauses)
    def reboot(self, down, slot, card, then):
        self.rig.reboot(down, slot, card)
        self.rig.wait(then)

    @rule(how=among("kill_agent", "stop_agent"), down=downs, kubelet=st.booleans(), then=pauses)
    def restart_agent(self, how, down, kubelet, then):
        getattr(self.rig, how)(down)
        if kubelet:
            self.rig.restart_kubelet()
        self.rig.wait(then)

    @rule(then=pauses)
    def restart_kubelet(self, then):
        self.rig.restart_kubelet()
        self.rig.wait(then)

    @rule(on=st.booleans(), then=pauses)
    def connect(self, on, then):
        self.rig.connect(on)
        self.rig.wait(then)

    @rule(seconds=among(None, 4, 600), wait=pauses, slot=slots, recheck=mostly, then=pauses)
    def reset_gpu(self, seconds, wait, slot, recheck, then):
        self.rig.release_driver(seconds)
        self.rig.wait(wait)
        self.rig.reset(slot)
        if recheck:
            self.rig.recheck(slot)
        self.rig.wait(then)

    @rule(operator=st.booleans(), drain=mostly, wait=pauses, then=pauses)
    def begin_upgrade(self, operator, drain, wait, then):
        self.rig.pause_for_upgrade(True) if operator else self.rig.release_driver(600)
        if drain:
            self.rig.end_pods()
        self.rig.wait(wait)
        self.rig.unload_driver()
        self.rig.wait(then)

    @rule(wait=pauses, then=pauses)
    def end_upgrade(self, wait, then):
        self.rig.load_driver()
        self.rig.wait(wait)
        self.rig.pause_for_upgrade(False)
        self.rig.wait(then)

    @rule(call=calls, code=codes, lasting=among(0, 0, 0.05, 2, 20), late=st.booleans(), move=moves)
    def fail_call(self, call, code, lasting, late, move):
        self.rig.trap(call[0], among=call[1], code=code, lasting=lasting, late=late)
        self.assign(*move)

    @rule(call=calls, hang=among(3, 70), late=st.booleans(), move=moves)
    def hang_in_call(self, call, hang, late, move):
        self.rig.trap(call[0], among=call[1], hang=hang, late=late)
        self.assign(*move)

    @rule(call=calls, late=st.booleans(), move=moves)
    def kill_in_call(self, call, late, move):
        self.rig.trap(call[0], among=call[1], late=late)
        self.assign(*move)


class MixedHistory(History):
    """Pools begin under one backend, and are made anew under any."""

    @rule(name=pools, backend=backends, slot=slots, shape=shapes, then=pauses)
    def bring_another_backend(self, name, backend, slot, shape, then):
        self.rig.set_pool(name, name, backend)
        self.move_with_pods_waiting(slot, [(name, shape, then)])

    @rule(backend=backends, shape=shapes, then=pauses)
    def switch_every_pool(self, backend, shape, then):
        self.rig.backend = backend
        for name in POOLS:
            self.rig.set_pool(name, name)
        self.rig.wait(then)
        for name in POOLS:
            self.rig.start_pod(name, 1, shape, 20)

    @rule(present=mostly, then=pauses)
    def set_library(self, present, then):
        self.rig.set_library(present)
        self.rig.wait(then)


# After its tenth example Hypothesis mostly varies earlier ones, so several short runs see more than one long.
SETTINGS = hypothesis.settings(
    max_examples=10,
    stateful_step_count=40,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
    deadline=None,
    database=None,
)


SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_history_has_a_gpu_held_twice_and_each_converges(seed):
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: History()), settings=SETTINGS)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_no_history_has_two_backends_on_the_node_and_each_converges(seed):
    backend = ("DRA", "HAMi")[seed // 2 % 2]
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: MixedHistory(backend)), settings=SETTINGS)
