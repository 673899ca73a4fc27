# What puts admission in force. These expressions are the only copy of the rules that they state:
# a real API server and the in-memory one both evaluate this file. The chart changes only the
# namespace and the Service's port, and gpuplane/admission/manifests.yaml is a link to it.
#
# The webhooks fail closed. They can afford to, as each sees only the requests that it must judge.
apiVersion: v1
kind: List
items:
  - apiVersion: admissionregistration.k8s.io/v1
    kind: MutatingWebhookConfiguration
    metadata: {name: gpuplane}
    webhooks:
      - name: mutate-pod.gpu.deckhouse.io
        clientConfig:
          service: {namespace: gpuplane-system, name: gpuplane-webhook, path: /mutate/pod}
        admissionReviewVersions: [v1]
        sideEffects: None
        failurePolicy: Fail
        timeoutSeconds: 10
        rules:
          - &pod-creation {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
        namespaceSelector:
          matchLabels: {gpu.deckhouse.io/enabled: "true"}
        matchConditions:
          # An extended resource always has a limit. A limit of zero asks for nothing.
          - &requests-a-pool
            name: requests-a-pool
            expression: >-
              (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : []))
              .exists(c, has(c.resources) && has(c.resources.limits) && c.resources.limits.exists(k,
              (k.startsWith('gpu.deckhouse.io/') || k.startsWith('cluster.gpu.deckhouse.io/'))
              && c.resources.limits[k] != '0'))
        # A later webhook may add a container that requests the pool, or replace the tolerations.
        reinvocationPolicy: IfNeeded

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata: {name: gpuplane}
    webhooks:
      - name: validate-pod.gpu.deckhouse.io
        clientConfig:
          service: {namespace: gpuplane-system, name: gpuplane-webhook, path: /validate/pod}
        <<: &fail-closed
          admissionReviewVersions: [v1]
          sideEffects: None
          failurePolicy: Fail
          timeoutSeconds: 10
        rules: [*pod-creation]
        namespaceSelector:
          matchLabels: {gpu.deckhouse.io/enabled: "true"}
        matchConditions: [*requests-a-pool]

      - name: validate-pool.gpu.deckhouse.io
        clientConfig:
          service: {namespace: gpuplane-system, name: gpuplane-webhook, path: /validate/pool}
        <<: *fail-closed
        rules:
          - apiGroups: [gpu.deckhouse.io]
            apiVersions: [v1alpha1]
            operations: [CREATE, UPDATE]
            resources: [gpupools, clustergpupools]
        matchConditions:
          - name: new-or-changed-spec
            expression: request.operation == 'CREATE' || object.spec != oldObject.spec

      - name: validate-device.gpu.deckhouse.io
        clientConfig:
          service: {namespace: gpuplane-system, name: gpuplane-webhook, path: /validate/device}
        <<: *fail-closed
        rules:
          - {apiGroups: [gpu.deckhouse.io], apiVersions: [v1alpha1], operations: [UPDATE], resources: [gpudevices]}
        matchConditions:
          - name: gains-an-assignment
            expression: >-
              has(object.metadata.annotations) &&
              ['gpu.deckhouse.io/assignment', 'cluster.gpu.deckhouse.io/assignment'].exists(k,
              k in object.metadata.annotations && !(has(oldObject.metadata.annotations)
              && k in oldObject.metadata.annotations
              && oldObject.metadata.annotations[k] == object.metadata.annotations[k]))

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-enabled-namespaces}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules: [*pod-creation]
        namespaceSelector:
          matchExpressions:
            - {key: gpu.deckhouse.io/enabled, operator: NotIn, values: ["true"]}
      matchConditions: [*requests-a-pool]
      validations:
        - expression: "false"
          reason: Forbidden
          messageExpression: >-
            'Pod ' + request.namespace + '/' + object.metadata.name
            + ' requests a GPU pool, but its namespace is not enabled for GPU pools; an administrator can run: '
            + 'kubectl label namespace ' + request.namespace + ' gpu.deckhouse.io/enabled=true'

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-pool-labels}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          # A write to the status can change labels too.
          - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
      validations:
        - expression: >-
            ['gpu-control-plane.deckhouse.io/pool', 'gpu-control-plane.deckhouse.io/pool-scope'].all(k,
            (has(object.metadata.labels) && k in object.metadata.labels ? [object.metadata.labels[k]] : []) ==
            (has(oldObject.metadata.labels) && k in oldObject.metadata.labels ? [oldObject.metadata.labels[k]] : []))
          reason: Forbidden
          messageExpression: >-
            'the labels gpu-control-plane.deckhouse.io/pool and pool-scope of Pod ' + request.namespace + '/'
            + object.metadata.name + ' cannot be changed; create a new Pod to use another pool'

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-agent-own-node}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          - apiGroups: [gpu.deckhouse.io]
            apiVersions: [v1alpha1]
            operations: [CREATE, UPDATE, DELETE]
            resources: [gpunodestates, gpunodestates/status]
      matchConditions:
        - name: from-an-agent
          expression: request.userInfo.username == 'system:serviceaccount:gpuplane-system:gpuplane-agent'
      validations:
        # A token that is bound to a Pod carries the name of the Pod's node.
        - expression: >-
            has(request.name) && has(request.userInfo.extra)
            && 'authentication.kubernetes.io/node-name' in request.userInfo.extra
            && request.userInfo.extra['authentication.kubernetes.io/node-name'] == [request.name]
          reason: Forbidden
          messageExpression: >-
            'an agent may write only the GPUNodeState of its own node, and '
            + (has(request.name) ? request.name : 'a generated name')
            + ' is not the node of its token; run it with a Pod-bound token and the name of that node'

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-enabled-namespaces}
    spec: {policyName: gpuplane-enabled-namespaces, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-pool-labels}
    spec: {policyName: gpuplane-pool-labels, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-agent-own-node}
    spec: {policyName: gpuplane-agent-own-node, validationActions: [Deny]}
