apiVersion: batch/v1
kind: Job
metadata: {name: gpuplane-fleet}
spec:
  completionMode: Indexed
  # The number of shards.
  completions: 4
  parallelism: 1
  # A shard that finds a violation fails, once, and the others go on.
  backoffLimitPerIndex: 0
  template:
    spec:
      serviceAccountName: gpuplane-fleet
      restartPolicy: Never
      # A shard that is told to stop first removes its nodes.
      terminationGracePeriodSeconds: 900
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shard
          image: gpuplane
          args:
            - sim
            - run
            - --shard=$(JOB_COMPLETION_INDEX)/1
            - --kubeconfig=/config/kubeconfig
            - /config/scenario.yaml
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: gpuplane-fleet}
