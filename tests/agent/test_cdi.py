"""The CDI injector, on a node's files as NVIDIA's driver and toolkit leave them."""

import json
import os
import shutil
import threading

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from agent.cdi import injector as injector_module
from agent.cdi.choice import choose_injector
from agent.cdi.injector import CdiInjector
from agent.cdi.nvidia import MAJORS, MIG_MINORS, NvidiaEdits
from agent.cdi.reading import MOST_BYTES, parse_spec
from agent.engines.injection import Injection, Part
from agent.hardware.backends import Site, open_backend
from agent.hardware.interface import Partition
from agent.kubelet.directory import KubeletDirectory
from fakes.nvml.cdi import FakeEdits
from testbed.nvidia_files import CONTROL_NODES, DRIVER_ROOT, HOOK, SOCKET, NvidiaFiles, toolkit_spec
from testbed.waiting import eventually

# The injector has a thread of its own, which virtual time does not wait for.
pytestmark = pytest.mark.sockets

OLD, NEW = "570.86.15", "580.95.05"
CARD = Partition("GPU-a", minor=0)
NVIDIA_SPEC = "/var/run/cdi/nvidia.yaml"


def mig(profile="3g.40gb", start=0, instance=2, uuid="MIG-1"):
    return Partition(uuid, start, minor=1, instance_id=instance, compute_id=0, profile=profile)


class Node(NvidiaFiles):
    def __init__(self, root, kubelet_dir):
        super().__init__(root)
        self.folder, self.kubelet = root / "run/cdi", KubeletDirectory(kubelet_dir)
        self.kubelet.plugins.mkdir()
        self.folder.mkdir(parents=True)
        (root / "var").mkdir()
        (root / "var/run").symlink_to("/run")
        self.load_module()
        self.install_driver(OLD)
        self.publish(toolkit_spec(OLD))
        self.start_agent()

    def write(self, on_node, content=""):
        """The link is absolute, as on a real node, and must not be followed from here."""
        return super().write(on_node.replace("/var/run/", "/run/"), content)

    def start_agent(self, injection=Injection.CDI):
        site = Site("n1", self.root, ())
        self.injector = choose_injector(
            injection,
            backend=open_backend("nvml", site),
            site=site,
            cdi_dir=self.folder,
            kubelet=self.kubelet,
        )

    async def prepare(self, version=OLD, **layouts):
        return await self.injector.prepare({f"GPU-{key}": parts for key, parts in layouts.items()}, version)

    def answer(self, gpu, partition):
        return self.injector.inject([Part(f"GPU-{gpu}", partition)])

    def files(self):
        return {path.name: path.stat().st_ino for path in self.folder.glob("gpuplane*")}

    def edits(self, answer):
        """What a runtime would apply, or None if a name is unknown."""
        specs = [json.loads(path.read_text()) for path in self.folder.glob("gpuplane*.json")]
        known = {f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]}
        if not set(answer.cdi_devices) <= set(known):
            return None
        keys = "env", "deviceNodes", "mounts", "hooks"
        return {key: [e for name in answer.cdi_devices for e in known[name].get(key, ())] for key in keys}

    def numbers(self, answer):
        return {
            n["path"]: (n["major"], n["minor"]) for n in self.edits(answer)["deviceNodes"] if "major" in n
        }


@pytest.fixture
def node(tmp_path, kubelet_dir):
    return Node(tmp_path, kubelet_dir)


@pytest.mark.parametrize("management", [False, True], ids=["toolkit", "operator"])
async def test_a_container_gets_the_driver_and_its_own_gpu_alone(node, management):
    (node.folder / "nvidia.yaml").unlink()
    name = "management.nvidia.com-gpu.yaml" if management else "nvidia.yaml"
    node.publish(toolkit_spec(OLD, management=management), f"/var/run/cdi/{name}")
    assert await node.prepare(a=[CARD], b=[mig(), mig(start=4, instance=1, uuid="MIG-2")]) == {}

    edits = node.edits(answer := node.answer("b", mig()))
    assert node.numbers(node.answer("a", CARD)) == {"/dev/nvidia0": (60, 0)}
    assert node.numbers(answer) == {
        "/dev/nvidia1": (60, 1),
        "/dev/nvidia-caps/nvidia-cap156": (61, 156),
        "/dev/nvidia-caps/nvidia-cap157": (61, 157),
    }
    assert edits["deviceNodes"][:-3] == [{"path": p, "hostPath": DRIVER_ROOT + p} for p in CONTROL_NODES]
    assert edits["mounts"] == toolkit_spec(OLD)["containerEdits"]["mounts"]
    assert edits["hooks"] == toolkit_spec(OLD)["containerEdits"]["hooks"]
    assert edits["env"][1:] == ["NVIDIA_VISIBLE_DEVICES=void", "GPUPLANE_DEVICE_1_0=MIG-1"]
    assert answer.envs == {"NVIDIA_VISIBLE_DEVICES": "void"}


def test_fake_gpus_have_the_real_ones_file_names(node):
    def paths(source):
        return [[n.path for n in nodes] for nodes in source.nodes([CARD, mig(), mig(instance=14)])]

    assert paths(FakeEdits()) == paths(NvidiaEdits(node.root))


async def test_shared_edits_that_would_open_gpus_are_left_out(node):
    await node.prepare(a=[CARD])
    clean = node.edits(node.answer("a", CARD))
    spec = toolkit_spec(OLD)
    shared = spec["containerEdits"]
    shared["env"] += ["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_MIG_CONFIG_DEVICES=all"]
    shared["deviceNodes"] += map(dict, spec["devices"][0]["containerEdits"]["deviceNodes"])
    shared["mounts"] += [
        {"hostPath": "/dev/", "containerPath": "/host-dev"},
        {"hostPath": f"{DRIVER_ROOT}/dev/nvidia1", "containerPath": "/gpu"},
        {"hostPath": "/dev/null", "containerPath": "/var/run/nvidia-container-devices/all"},
    ]
    node.write("/dev/null")
    node.publish(spec)
    assert await node.prepare(a=[CARD]) == {}
    assert node.edits(node.answer("a", CARD)) == clean


async def test_a_name_follows_a_remade_instance_but_never_another_shape(node):
    await node.prepare(b=[mig()])
    held = node.answer("b", mig())
    await node.prepare(b=[mig(instance=1, uuid="MIG-9")])
    assert "/dev/nvidia-caps/nvidia-cap147" in node.numbers(held)

    earlier = [held]
    for partition in (*map(mig, ("4g.40gb", "1g.10gb", "1g.10gb+me", "1g.10gb-me")), CARD):
        assert await node.prepare(b=[partition]) == {}
        assert not any(map(node.edits, earlier))
        earlier.append(node.answer("b", partition))
        assert node.edits(earlier[-1])


async def test_a_restarted_agent_rewrites_nothing_and_keeps_what_pods_may_hold(node):
    await node.prepare(a=[CARD], b=[mig()])
    before = node.files()
    node.start_agent()
    assert await node.prepare(version="") == {}
    assert await node.prepare(a=[CARD], b=None) == {}
    assert node.files() == before

    await node.prepare(b=None)
    assert node.edits(node.answer("b", mig())) and not node.edits(node.answer("a", CARD))
    await node.prepare()
    await node.prepare(a=None, b=None)
    assert [path.name for path in node.folder.iterdir()] == ["nvidia.yaml"]
    assert list(node.kubelet.plugins.iterdir()) == []


async def test_a_damaged_file_of_ours_is_written_anew(node):
    await node.prepare(a=[CARD])
    node.write("/run/cdi/gpuplane-GPU-a.json", b"\xff{")
    node.write("/run/cdi/gpuplane-GPU-a.draft", "{")
    assert await node.prepare(a=[CARD]) == {}
    assert node.edits(node.answer("a", CARD)) and len(node.files()) == 2


async def test_a_new_driver_holds_gpus_back_until_the_toolkit_has_followed(node):
    await node.prepare(a=[CARD], b=[mig()])
    node.install_driver(NEW)
    problems = await node.prepare(NEW, a=[CARD], b=None)
    assert list(problems) == ["GPU-a"] and problems["GPU-a"].reason == "CDIUnavailable"
    assert f"{NVIDIA_SPEC}: it is not for the running driver, {NEW}" in problems["GPU-a"].message
    assert "nvidia-ctk cdi generate" in problems["GPU-a"].message

    node.publish(toolkit_spec(NEW), "/etc/cdi/nvidia.yaml")
    assert await node.prepare(NEW, a=[CARD], b=None) == {}
    assert node.edits(node.answer("b", mig()))["mounts"][-1]["hostPath"].endswith(NEW)


@pytest.mark.parametrize(
    ("gone", "cause"),
    [
        ("/run/cdi/nvidia.yaml", "no nvidia*.yaml or .json in /var/run/cdi or /etc/cdi"),
        (f"{DRIVER_ROOT}/usr/lib64/libcuda.so.{OLD}", f"the node has no '{DRIVER_ROOT}/usr/lib64/libcuda"),
        (f"{DRIVER_ROOT}/dev/nvidia-uvm", "dev/nvidia-uvm'"),
        (HOOK, HOOK),
        (MAJORS, "cannot read /proc/devices"),
    ],
)
async def test_a_missing_file_is_named(node, gone, cause):
    (node.root / gone[1:]).unlink()
    assert cause in (await node.prepare(a=[CARD]))["GPU-a"].message


async def test_a_stopped_daemons_socket_is_not_mounted(node):
    (node.root / (DRIVER_ROOT + SOCKET)[1:]).unlink()
    assert await node.prepare(a=[CARD]) == {}
    assert SOCKET not in str(node.edits(node.answer("a", CARD)))


async def test_an_older_drivers_name_for_its_major_is_known(node):
    node.write(MAJORS, "Character devices:\n195 nvidia-frontend\n\nBlock devices:\n  9 nvidia\n")
    await node.prepare(a=[CARD])
    assert node.numbers(node.answer("a", CARD)) == {"/dev/nvidia0": (195, 0)}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (mig(instance=99), f"{MIG_MINORS} does not list gpu1/gi99"),
        (mig("1g/../x"), "cannot name a CDI device"),
        (Partition("GPU-b"), "no device file"),
    ],
)
async def test_one_gpus_trouble_removes_its_spec_and_no_other(node, bad, cause):
    await node.prepare(a=[CARD], b=[mig()])
    problems = await node.prepare(b=[bad], a=[CARD])
    assert list(problems) == ["GPU-b"] and cause in problems["GPU-b"].message
    assert node.edits(node.answer("a", CARD)) and not node.edits(node.answer("b", mig()))


async def test_a_folder_that_cannot_be_written_is_named(node):
    node.folder = node.write("/file") / "cdi"
    node.start_agent()
    assert "Not a directory; make --cdi-dir" in (await node.prepare(a=[CARD]))["GPU-a"].message


def without_uvm():
    spec = toolkit_spec(OLD)
    del spec["containerEdits"]["deviceNodes"][1]
    return yaml.safe_dump(spec)


RUBBISH = {
    "it is empty": "# nothing\n",
    "it is no CDI spec": b"\x00\xff\xfe",
    "Expected `object`": "- a\n",
    "larger than 1 MiB": "#" * (MOST_BYTES + 1),
    "nested more than 16": "- " * 400_000,
    "more than 50,000 values": "[" + "[]," * 300_000,
    "aliases": "a: &a [1]\nb: [*a, *a]\n",
    "its kind is 'other.com/gpu'": yaml.safe_dump(toolkit_spec(OLD) | {"kind": "other.com/gpu"}),
    "hookName": yaml.safe_dump(toolkit_spec(OLD)).replace("createContainer", "whenever"),
    "lacks /dev/nvidia-uvm": without_uvm(),
}


@pytest.mark.parametrize("cause", RUBBISH)
async def test_a_bad_spec_is_named_and_hides_no_good_one(node, cause):
    node.write(NVIDIA_SPEC, RUBBISH[cause])
    assert cause in (await node.prepare(a=[CARD]))["GPU-a"].message
    node.publish(toolkit_spec(OLD), "/etc/cdi/nvidia.yaml")
    assert await node.prepare(a=[CARD]) == {}


async def test_a_pipe_is_not_opened(node):
    (node.folder / "nvidia.yaml").unlink()
    os.mkfifo(node.folder / "nvidia.yaml")
    assert "not a regular file" in (await node.prepare(a=[CARD]))["GPU-a"].message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [yaml.safe_dump, lambda spec: json.dumps(spec, indent="\t")])
def test_a_spec_reads_the_same_however_it_was_saved(encoding, dump):
    spec = toolkit_spec(OLD)
    saved = dump(spec | {"annotations": None}).replace("\n", "\r\n").encode(encoding)
    assert parse_spec(saved) == parse_spec(yaml.safe_dump(spec).encode())


@given(
    st.integers(0, 1500),
    st.integers(0, 40),
    st.binary(max_size=8) | st.text("[]{}:,-&*!?\n ").map(str.encode),
)
def test_a_damaged_spec_is_read_or_refused_with_a_cause(start, length, damage):
    whole = yaml.safe_dump(toolkit_spec(OLD)).encode()
    try:
        assert isinstance(parse_spec(whole[:start] + damage + whole[start + length :]).kind, str)
    except ValueError as error:
        assert str(error).startswith("it ")


async def test_a_file_system_that_hangs_costs_one_thread_and_then_recovers(node, monkeypatch):
    release, calls = threading.Event(), []

    class Hanging(NvidiaEdits):
        def driver(self, version):
            calls.append(version)
            release.wait()
            return super().driver(version)

    node.injector = CdiInjector(Hanging(node.root), node.folder, marker=node.root / "marker")
    with monkeypatch.context() as patch:
        patch.setattr(injector_module, "PREPARE_SECONDS", 0.01)
        for _ in range(3):
            assert "hangs" in (await node.prepare(a=[CARD]))["GPU-a"].message
        await eventually(lambda: calls)
    assert calls == [OLD]
    release.set()

    async def recovered():
        return await node.prepare(a=[CARD]) == {}

    await eventually(recovered)


async def test_by_environment_nothing_is_written_unless_pods_may_hold_cdi_names(node):
    node.start_agent(Injection.ENV)
    await node.prepare(a=[CARD])
    assert node.files() == {}

    node.start_agent(Injection.CDI)
    await node.prepare(a=[CARD])
    held = node.answer("a", CARD)
    shutil.rmtree(node.folder)
    node.start_agent(Injection.ENV)
    assert list(await node.prepare(a=[CARD])) == [""]
    assert node.answer("a", CARD) == ({"NVIDIA_VISIBLE_DEVICES": "GPU-a"}, (), ())
    node.publish(toolkit_spec(OLD))
    await node.prepare(a=[CARD])
    assert node.edits(held)
