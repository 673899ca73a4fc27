"""The kubelet's methods."""

from agent.kubelet.wire import deviceplugin_pb2, podresources_pb2
from agent.rpc.methods import Method

VERSION = "v1beta1"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

REGISTER = Method(deviceplugin_pb2.DESCRIPTOR, "Registration", "Register")
GET_OPTIONS = Method(deviceplugin_pb2.DESCRIPTOR, "DevicePlugin", "GetDevicePluginOptions")
LIST_AND_WATCH = Method(deviceplugin_pb2.DESCRIPTOR, "DevicePlugin", "ListAndWatch")
PREFER = Method(deviceplugin_pb2.DESCRIPTOR, "DevicePlugin", "GetPreferredAllocation")
ALLOCATE = Method(deviceplugin_pb2.DESCRIPTOR, "DevicePlugin", "Allocate")
LIST_POD_RESOURCES = Method(podresources_pb2.DESCRIPTOR, "PodResourcesLister", "List")
