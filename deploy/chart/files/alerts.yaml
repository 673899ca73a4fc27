# A Prometheus rule file. It expects the labels job=gpuplane-<component> and, on agents, node, as the
# chart's PodMonitor sets them.
groups:
  - name: gpuplane
    rules:
      - alert: GpuplaneNoLeader
        expr: absent(gpuplane_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpuplane controller leads
          description: Assignments and statuses do not change. Running Pods are not affected. Check the Pods of gpuplane-controller.

      - alert: GpuplaneCacheNotSynced
        expr: gpuplane_cache_synced == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The gpuplane leader cannot read the cluster
          description: "{{ $labels.pod }} reconciles nothing until it has listed every kind. Its log names the kind and the error."

      - alert: GpuplaneReconcilesFailing
        expr: >-
          sum by (controller) (rate(gpuplane_reconciles_total{result="failure"}[10m]))
          / sum by (controller) (rate(gpuplane_reconciles_total[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most reconciles of a gpuplane controller fail
          description: The leader's log has the errors of the controller {{ $labels.controller }}.

      - alert: GpuplaneApiRequestsFailing
        expr: >-
          sum by (job) (rate(gpuplane_api_requests_total{code=~"0|401|403|429|5.."}[10m]))
          / sum by (job) (rate(gpuplane_api_requests_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server refuses gpuplane, or does not answer
          description: Over a fifth of the requests of {{ $labels.job }} fail. Check its log, its RBAC and the API server.

      - alert: GpuplaneWebhookDown
        expr: absent(gpuplane_webhook_certificate_expiry_timestamp_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpuplane webhook serves
          description: New GPU Pods, pool changes and assignments are refused. Check the Pods of gpuplane-webhook.

      - alert: GpuplaneWebhookSlow
        expr: histogram_quantile(0.99, sum by (le, path) (rate(gpuplane_admission_review_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Admission by gpuplane is slow
          description: One review in 100 at {{ $labels.path }} takes over a second. Add webhook replicas, or check the API server.

      - alert: GpuplaneCertificateExpiring
        expr: gpuplane_webhook_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The gpuplane webhook's certificate has not been renewed
          description: That of {{ $labels.pod }} expires within 14 days. Check its log, or cert-manager.

      - alert: GpuplaneAgentDown
        expr: up{job="gpuplane-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A gpuplane agent does not answer
          description: No new Pod may get a GPU on {{ $labels.node }}. Check the node and its agent's Pod.

      - alert: GpuplaneNodeNotReady
        expr: gpuplane_agent_driver_ready == 0 or gpuplane_agent_toolkit_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A GPU node lacks a working driver or container toolkit
          description: "For the cause: kubectl describe gpunodestate {{ $labels.node }}"

      - alert: GpuplanePoolDegraded
        expr: max by (pool, pool_namespace) (gpuplane_pool_faulted_devices) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pool has faulted GPUs
          description: "For the causes and their remedies: gpuplane explain pool {{ $labels.pool }}"

      - alert: GpuplanePoolNotConfigured
        expr: min by (pool, pool_namespace) (gpuplane_pool_configured) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pool takes no GPUs and no Pods
          description: The condition Configured of the pool {{ $labels.pool }} has the cause.

      - alert: GpuplaneAssignmentsPending
        expr: max(gpuplane_devices{state="PendingAssignment"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: GPUs wait to be offered to their pool
          description: "They may wait for Pods to end. To list them: kubectl get gpudevices --field-selector status.state=PendingAssignment"

      - alert: GpuplaneStorageDriverDown
        expr: up{job=~"gpuplane-csi-(controller|node)"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A Pod of the storage driver does not answer
          description: Check {{ $labels.job }} on {{ $labels.node }}. While a node's driver is away, its thin volumes are not extended.

      - alert: GpuplaneStorageLow
        expr: gpuplane_csi_group_free_bytes / gpuplane_csi_group_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The shared volume group is nine tenths full
          description: Writers pause once it is full. Grow it with pvresize or vgextend, or delete volumes and snapshots.

      - alert: GpuplaneVolumeStarved
        expr: gpuplane_csi_starved_volumes > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A thin volume cannot be extended
          description: Writers on {{ $labels.node }} are paused, or soon will be. Grow the volume group, or delete volumes and snapshots.
