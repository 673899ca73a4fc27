"""What to do about each reason that a condition, or `explain` itself, can give."""

from typing import NamedTuple

from gpuplane.api import names


class Remedy(NamedTuple):
    advice: str
    # Each is a command, and perhaps " # " and a comment. One whose {fields} are not all known is left out.
    steps: tuple[str, ...]


_RECHECK = "gpuplane recheck {device}"
_UNASSIGN = "gpuplane unassign {device}"
_DOCTOR = "kubectl exec {agent} -n {system} -- gpuplane doctor # checks the node as its agent sees it"
_ON_NODE = "sudo gpuplane doctor # on {node}, if gpuplane is installed there"
_DRAIN = "kubectl drain {node} --ignore-daemonsets"
_REBOOT = (_DRAIN, "sudo reboot # on {node}", "kubectl uncordon {node}")
_RESET = (
    "gpuplane cordon {device} --until-empty",
    "gpuplane release-driver {node}",
    "sudo nvidia-smi -r -i {uuid} # on {node}",
    _RECHECK,
    "gpuplane uncordon {device}",
)
_RESTART_AGENT = "kubectl delete pod {agent} -n {system} # Pods on its GPUs run on"
_AGENTS = "kubectl describe daemonset gpuplane-agent -n {system}"
_EDIT_POOL = (
    "kubectl edit gpupool {own_pool} -n {pool_namespace}",
    "kubectl edit clustergpupool {cluster_pool}",
)
_DELETE_POOL = (
    "kubectl delete gpupool {own_pool} -n {pool_namespace}",
    "kubectl delete clustergpupool {cluster_pool}",
)
_OTHER_GPU = (_UNASSIGN, "gpuplane assign {pool} --count 1 # takes a free GPU that suits the pool")
_GROW_ON_NODE = "gpuplane assign {pool} --node {target} --count {target_gpus}"
_GROW = ("gpuplane assign {pool} --count {gpus}", _GROW_ON_NODE)
_LABEL = "kubectl label node {node} {labels} # only if that is true of the node"
_MAKE_AGAIN = "kubectl delete pod {pod} -n {pod_namespace} # its Job or Deployment makes a new one"
_DESCRIBE_POD = "kubectl describe pod {pod} -n {pod_namespace}"
_END_HOLDER = "kubectl delete pod {holder} -n {holder_namespace} # only if it need not finish"


def _remedy(advice: str, *steps: str) -> Remedy:
    return Remedy(advice, steps)


_UPGRADE = _remedy(
    "The GPU Operator is upgrading the driver. The agent comes back by itself.",
    "kubectl get node {node} -L nvidia.com/gpu-driver-upgrade-state",
)
# For `DriverReleased=False`, whose reasons mean something else on a GPU.
FAILED_RELEASE = _remedy(
    "NVML is still open, so a reset or an upgrade would fail. If that lasts, reboot the node.", *_REBOOT
)
_DRIVER = (_DOCTOR, _ON_NODE, _RECHECK)

# By reason: of hardware and drivers, of assignments, of pools, of nodes, and of Pods.
REMEDIES: dict[str, Remedy] = {
    "XID": _remedy("Reset the GPU, or reboot its node. If the XID comes back, replace the card.", *_RESET),
    "DoubleBitECC": _remedy(
        "Its memory had an error that could not be corrected. A reset retires the page; "
        "replace the card if it happens again.",
        *_RESET,
    ),
    "ResetRequired": _remedy("Reset the GPU. Where that is refused, as in a VM, reboot the node.", *_RESET),
    "InstanceFaulted": _remedy(
        "The other MIG instances go on serving. End the Pods on the failed one, and check it again.",
        _RECHECK,
    ),
    "GPULost": _remedy("Reboot the node. If it is lost again, check its seating and power.", *_REBOOT),
    "RebootRequired": _remedy("A reset will not do: reboot the node.", *_REBOOT),
    "NotResponding": _remedy(
        "The driver hangs on it. If a new check does not pass, reboot.", _RECHECK, *_REBOOT
    ),
    "RowRemapFailure": _remedy("Its memory cannot be repaired. Replace the card.", *_OTHER_GPU),
    "NVMLError": _remedy("Check it again. If that fails, reset it.", _RECHECK, *_RESET),
    "NoPermission": _remedy(
        "The agent must run privileged, as the chart has it. Restore that, and restart it.",
        _DOCTOR,
        "kubectl rollout restart daemonset gpuplane-agent -n {system}",
    ),
    "Absent": _remedy(
        "Put a card in the slot, or reboot if one is there.",
        "kubectl delete gpudevice {device} # if it is gone for good",
    ),
    "DriverMissing": _remedy("Install NVIDIA's driver on the node; the agent notices by itself.", *_DRIVER),
    "DriverNotLoaded": _remedy("Load the kernel module.", "sudo modprobe nvidia # on {node}", _RECHECK),
    "DriverVersionMismatch": _remedy("The old kernel module is still loaded. Reboot the node.", *_REBOOT),
    "DriverStuck": _remedy("The driver does not answer. Reboot the node.", *_REBOOT),
    "DriverReleased": _remedy(
        "The agent has let go of the driver on request, and comes back by itself.",
        "gpuplane release-driver {node} --end # to end it now",
    ),
    "DriverUpgrade": _UPGRADE,
    "PausedByGPUOperator": _UPGRADE,
    "InvalidRequest": _remedy("Ask again, or take the request back.", "gpuplane release-driver {node} --end"),
    "AgentError": _remedy(
        "This is a fault in gpuplane: please report its message. The agent keeps trying.",
        _RECHECK,
        _RESTART_AGENT,
    ),
    "DeviceFilesMissing": _remedy(
        "Have the driver make its device files.", "sudo nvidia-smi # on {node}", _RECHECK
    ),
    "ToolkitMissing": _remedy("Install NVIDIA's container toolkit on the node.", _DOCTOR, _ON_NODE),
    "CDIUnavailable": _remedy(
        "Have NVIDIA's toolkit describe the node's driver; the agent notices by itself.",
        "sudo nvidia-ctk system create-device-nodes --control-devices --load-kernel-modules # on {node}",
        "sudo nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml # on {node}",
    ),
    "InUse": _remedy(
        "Stop the process that has the GPU open, often a monitor such as DCGM. The agent keeps trying.",
        "sudo nvidia-smi -i {uuid} -q -d PIDS # on {node}: shows compute processes",
        "sudo fuser -v /dev/nvidiactl # on {node}: shows monitors too",
    ),
    "NoRoom": _remedy("A reset removes the instances that are in the way.", *_RESET),
    "MigIncomplete": _remedy("A reset removes the instances that are in the way.", *_RESET),
    "Cordoned": _remedy("Someone cordoned it. When the work on it is done:", "gpuplane uncordon {device}"),
    "Draining": _remedy("Nothing is wrong: it moves on when the Pods that hold it have ended.", _END_HOLDER),
    "KubeletUnavailable": _remedy(
        "Check that the kubelet runs, and that the chart's agent.kubeletDir is its directory.",
        _DOCTOR,
        "sudo systemctl restart kubelet # on {node}",
    ),
    "PoolNotFound": _remedy(
        "Create the pool, or assign the GPU to one that exists.",
        "gpuplane status pools",
        "gpuplane assign POOL {device}",
    ),
    "StaleAssignment": _remedy(
        "Assign it again, to the pool that now has the name.", "gpuplane assign {pool} {device}"
    ),
    "ConflictingAnnotations": _remedy(
        "Assigning it removes the other annotation.", "gpuplane assign {pool} {device}"
    ),
    "Ignored": _remedy("Remove its label.", f"kubectl label gpudevice {{device}} {names.IGNORE_LABEL}-"),
    "NodeDisabled": _remedy(
        "Remove the node's label.", f"kubectl label node {{node}} {names.ENABLED_LABEL}-"
    ),
    "NodeSelectorMismatch": _remedy(
        "Use a GPU on a node that the pool selects, or change the pool.",
        _LABEL,
        *_EDIT_POOL,
    ),
    "DeviceSelectorMismatch": _remedy("Use another GPU, or change the pool's deviceSelector.", *_OTHER_GPU),
    "ProfileNotSupported": _remedy("Use a GPU that has the pool's MIG profile.", *_OTHER_GPU),
    "MaxDevicesPerNode": _remedy("The limit cannot be changed. Use another node's GPU.", *_OTHER_GPU),
    "StrayPods": _remedy(
        "Delete the other namespace's waiting Pods.",
        f"kubectl get pods -A -l {names.POOL_LABEL}={{pool}} --field-selector spec.nodeName= # lists them",
    ),
    "BackendConflict": _remedy(
        "A node runs one backend. This goes on by itself once the other's GPUs and Pods have left the node. "
        "Or use another node's GPU.",
        "gpuplane status --node {node}",
        *_OTHER_GPU,
    ),
    "StaleDevicePlugin": _remedy(
        "Nothing is wrong: the kubelet forgets a device plugin five minutes after it has gone. "
        "A restart of the kubelet starts those minutes anew.",
        "kubectl wait gpudevice/{device} --for=condition=Assigned --timeout=10m",
    ),
    "HAMiLibraryMissing": _remedy(
        "Put HAMi-core's libvgpu.so on the node, and name it in the chart's agent.hami.library. "
        "The agent notices by itself.",
        _DOCTOR,
        _AGENTS,
    ),
    "HAMiFilesUnavailable": _remedy(
        "The agent must be able to write the chart's agent.hami.dir. Check that mount, and the node's disk.",
        _DOCTOR,
        _AGENTS,
    ),
    "MemoryUnknown": _remedy("HAMi cannot divide it. Use another GPU, or another backend.", *_OTHER_GPU),
    "ForeignDevicePlugin": _remedy(
        "Stop NVIDIA's device plugin on this node. With the GPU Operator:",
        "kubectl label node {node} nvidia.com/gpu.deploy.device-plugin=false --overwrite",
    ),
    "ForeignMigManager": _remedy(
        "Stop NVIDIA's MIG manager on this node.",
        "kubectl label node {node} nvidia.com/gpu.deploy.mig-manager=false --overwrite",
    ),
    "Unassigned": _remedy("Give it to a pool.", "gpuplane status pools", "gpuplane assign POOL {device}"),
    "InvalidSelector": _remedy("Correct the pool's selector.", *_EDIT_POOL),
    "NameCollision": _remedy("Delete this pool, and create it under another name.", *_DELETE_POOL),
    "BackendUnavailable": _remedy("The node's agent is older than this backend. Upgrade it.", _AGENTS),
    "SlicedMigUnsupported": _remedy(
        "Delete the pool, and create it with slicesPerUnit 1, the unit Card or another backend.",
        *_DELETE_POOL,
    ),
    "DRAUnavailable": _remedy(
        "DRA needs Kubernetes 1.34 or later, and the chart's current roles. It then starts by itself.",
        "kubectl api-resources --api-group resource.k8s.io",
    ),
    "DRAExtendedResourceDisabled": _remedy(
        "Turn on the feature gate DRAExtendedResource in the control plane and the kubelets; the pool "
        "notices by itself. Or create the pool again with another backend.",
        *_DELETE_POOL,
    ),
    "DeviceClassConflict": _remedy(
        "Delete the DeviceClass in the message, or create the pool again under another name.",
        "kubectl get deviceclasses -o custom-columns=NAME:.metadata.name,RESOURCE:.spec.extendedResourceName",
    ),
    "DeviceClassRefused": _remedy(
        "Restore the controller's role, or exempt it from the policy in the message. It keeps trying.",
        "kubectl describe clusterrole gpuplane-controller",
    ),
    "MembersFaulted": _remedy("Repair or replace them.", "gpuplane status devices --pool {pool} --unhealthy"),
    "PoolEmpty": _remedy("An administrator can give the pool GPUs.", *_GROW),
    "NodeDown": _remedy(
        "Bring the node back. What is shown of its GPUs dates from before it went down.",
        "kubectl describe node {node}",
        "sudo systemctl restart kubelet # on {node}, if it is up",
    ),
    "NodeGone": _remedy(
        "Its Node was deleted, and it should have gone too.", "kubectl delete gpudevice {device}"
    ),
    "NotLabelled": _remedy(
        "The agent runs on nodes that have the label.",
        f"kubectl label node {{node}} {names.PRESENT_LABEL}=true",
    ),
    "AgentMissing": _remedy(
        "The DaemonSet's Events say why; often a taint that it does not tolerate.", _AGENTS
    ),
    "AgentNotReady": _remedy(
        "The Pod's Events say why.", "kubectl describe pod {agent} -n {system}", _RESTART_AGENT
    ),
    "AwaitingAgent": _remedy("This takes seconds. If it lasts, restart the agent.", _RESTART_AGENT, _AGENTS),
    "NoReport": _remedy(
        "The agent has not started on the node, or cannot reach the API server.", _DOCTOR, _AGENTS
    ),
    "NotDiscovered": _remedy(
        "No agent knows this GPU.", "kubectl delete gpudevice {device} # a real one comes back"
    ),
    "NotAdvertised": _remedy(
        "The kubelet reports a change within some ten seconds. If this lasts, it has lost the agent.",
        _RESTART_AGENT,
        _AGENTS,
    ),
    "NoGPUs": _remedy(
        "If the node has no GPU, take its label away. Otherwise its driver does not see them.",
        _DOCTOR,
        f"kubectl label node {{node}} {names.PRESENT_LABEL}- # if it has none",
    ),
    "UnreadableGPUs": _remedy("A GPU does not answer. Reboot the node.", *_REBOOT),
    "GPUsNotServing": _remedy("See each of them.", "gpuplane status devices --node {node} --unhealthy"),
    "AwaitingController": _remedy(
        "This takes seconds. If it lasts, restart the controller.",
        "kubectl rollout restart deployment gpuplane-controller -n {system}",
    ),
    "NoController": _remedy(
        "Start the controller. GPUs that serve go on serving meanwhile.",
        "kubectl describe deployment gpuplane-controller -n {system}",
        "kubectl rollout restart deployment gpuplane-controller -n {system}",
    ),
    "PoolFull": _remedy("Wait for a Pod to end, or give the pool more GPUs.", *_GROW),
    "Fragmented": _remedy(
        "A Pod's units come from one node. Wait for Pods to end, or add GPUs on one node.",
        *_GROW,
    ),
    "RequestTooLarge": _remedy(
        "A Pod's units come from one node. Request fewer, or give the pool more of one node's GPUs.",
        *_GROW,
    ),
    "NoSuchPool": _remedy(
        "Create the pool, or make the Pod again with another's resource.", "gpuplane status pools"
    ),
    "NoPoolRequested": _remedy(
        "Request a pool in the container's limits, as in `gpu.deckhouse.io/POOL: 1`.", "gpuplane status pools"
    ),
    "NoPoolLabel": _remedy(
        "The webhook did not see it, so it has no toleration and is not counted. Make it again.",
        f"kubectl label namespace {{pod_namespace}} {names.ENABLED_LABEL}=true",
        _MAKE_AGAIN,
    ),
    "UntoleratedTaint": _remedy(
        "Add a toleration to the Pod, or remove the taint.", "kubectl taint node {node} {taint}-"
    ),
    "NodeCordoned": _remedy("When the work on the node is done:", "kubectl uncordon {node}"),
    "PodSelectorMismatch": _remedy(
        "Give the pool GPUs on a node that the Pod selects, or change its nodeSelector or affinity.",
        _GROW_ON_NODE,
        _LABEL,
        _DESCRIBE_POD,
    ),
    "SchedulingGated": _remedy("Whatever set the gate, such as a queue, has to lift it.", _DESCRIBE_POD),
    "AwaitingScheduler": _remedy(
        "This takes seconds. If it lasts, that scheduler is not running.", _DESCRIBE_POD
    ),
    "Unschedulable": _remedy("The scheduler's message names what else the Pod needs.", _DESCRIBE_POD),
    "UnexpectedAdmissionError": _remedy(
        "The kubelet had no healthy unit for it when it arrived, and never tries again. Make it again.",
        _MAKE_AGAIN,
        "gpuplane explain node {node}",
    ),
    "NotStarted": _remedy("It has its place in the pool. Its Events say more.", _DESCRIBE_POD),
}
