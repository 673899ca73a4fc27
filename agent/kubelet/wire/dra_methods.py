"""The methods of a DRA plugin. Apart from the others, since most nodes never load them."""

from agent.kubelet.wire import dra_pb2, pluginregistration_pb2
from agent.rpc.methods import Method

PLUGIN_TYPE = "DRAPlugin"
# A DRA plugin gives its services where other plugins give versions.
SERVICE = "v1.DRAPlugin"

GET_INFO = Method(pluginregistration_pb2.DESCRIPTOR, "Registration", "GetInfo")
NOTIFY = Method(pluginregistration_pb2.DESCRIPTOR, "Registration", "NotifyRegistrationStatus")
PREPARE = Method(dra_pb2.DESCRIPTOR, "DRAPlugin", "NodePrepareResources")
UNPREPARE = Method(dra_pb2.DESCRIPTOR, "DRAPlugin", "NodeUnprepareResources")
