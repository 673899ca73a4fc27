"""The generated messages, and the bytes that a kubelet expects of them."""

from agent.kubelet.wire import deviceplugin_pb2 as plugin
from agent.kubelet.wire import podresources_pb2 as pods
from agent.rpc import __main__ as generator


def field(number, *parts):
    """A length-delimited field, written without protobuf."""
    content = b"".join(parts)
    return bytes([number << 3 | 2, len(content)]) + content


def test_the_generated_files_have_not_drifted():
    present = {path: path.read_text() for path in generator.FOLDER.rglob("*_pb2.py*")}
    assert present == generator.generated(), "run `make generate`"


def test_what_the_agent_sends_has_the_kubelets_field_numbers():
    register = plugin.RegisterRequest(version="v", endpoint="e", resource_name="r")
    assert register.SerializeToString() == field(1, b"v") + field(2, b"e") + field(3, b"r")
    listed = plugin.ListAndWatchResponse(devices=[{"ID": "i", "health": "h"}])
    assert listed.SerializeToString() == field(1, field(1, b"i"), field(2, b"h"))
    allocated = plugin.AllocateResponse(container_responses=[{"envs": {"k": "v"}}])
    assert allocated.SerializeToString() == field(1, field(1, field(1, b"k"), field(2, b"v")))
    mounted = plugin.ContainerAllocateResponse(
        mounts=[{"container_path": "c", "host_path": "h", "read_only": True}]
    )
    assert mounted.SerializeToString() == field(2, field(1, b"c"), field(2, b"h"), b"\x18\x01")
    by_cdi = plugin.AllocateResponse(container_responses=[{"cdi_devices": [{"name": "n"}]}])
    assert by_cdi.SerializeToString() == field(1, field(5, field(1, b"n")))


def test_hints_and_preferences_have_the_kubelets_field_numbers():
    assert (
        plugin.DevicePluginOptions(get_preferred_allocation_available=True).SerializeToString() == b"\x10\x01"
    )
    near = plugin.Device(topology={"nodes": [{"ID": 0}, {"ID": 1}]})
    assert near.SerializeToString() == field(3, field(1), field(1, b"\x08\x01"))
    asked = plugin.PreferredAllocationRequest.FromString(
        field(1, field(1, b"a"), field(2, b"m"), b"\x18\x02")
    )
    [one] = asked.container_requests
    assert (one.available_deviceIDs, one.must_include_deviceIDs, one.allocation_size) == (["a"], ["m"], 2)
    answer = plugin.PreferredAllocationResponse(container_responses=[{"deviceIDs": ["a"]}])
    assert answer.SerializeToString() == field(1, field(1, b"a"))


def test_fields_that_the_agent_leaves_out_are_skipped():
    devices = field(2, field(1, b"r"), field(2, b"a"), field(2, b"b"), field(3, b""))
    container = field(3, field(1, b"main"), devices, field(3, b"\x01\x02"))
    answer = pods.ListPodResourcesResponse.FromString(field(1, field(1, b"pod"), field(2, b"ns"), container))
    [pod] = answer.pod_resources
    [held] = pod.containers[0].devices
    assert (pod.name, pod.namespace, held.resource_name, held.device_ids) == ("pod", "ns", "r", ["a", "b"])
