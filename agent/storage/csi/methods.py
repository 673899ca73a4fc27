"""CSI's methods, by the name of the Python method that serves each: `create_volume`, `node_get_info`."""

import re

from agent.rpc.methods import Method
from agent.storage.csi.csi_pb2 import DESCRIPTOR

METHODS = {
    re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower(): Method(DESCRIPTOR, service.name, method.name)
    for service in DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
