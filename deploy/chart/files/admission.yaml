# What puts admission in force. These expressions are the only copy of the rules that they state:
# a real API server and the in-memory one both evaluate this file. The chart changes only the
# namespace, the Service's port and the schedulers' user names, and gpuplane/admission/manifests.yaml
# is a link to it.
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
        - &from-an-agent
          name: from-an-agent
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
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-agent-own-slices}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          - apiGroups: [resource.k8s.io]
            apiVersions: [v1]
            operations: [CREATE, UPDATE, DELETE]
            resources: [resourceslices]
      matchConditions: [*from-an-agent]
      validations:
        # Neither field can be changed later.
        - expression: >-
            has(request.userInfo.extra) && 'authentication.kubernetes.io/node-name' in request.userInfo.extra
            && (request.operation == 'CREATE'
            ? has(object.spec.nodeName) && object.spec.driver == 'gpu.deckhouse.io'
            && request.userInfo.extra['authentication.kubernetes.io/node-name'] == [object.spec.nodeName]
            : has(oldObject.spec.nodeName) && oldObject.spec.driver == 'gpu.deckhouse.io'
            && request.userInfo.extra['authentication.kubernetes.io/node-name'] == [oldObject.spec.nodeName])
          reason: Forbidden
          messageExpression: >-
            'an agent may write only the ResourceSlices of driver gpu.deckhouse.io on its own node, and '
            + (has(request.name) ? request.name : 'this')
            + ' is not one; run it with a Pod-bound token and the name of that node'

  # The next four leave one way to a DRA pool's units: the claim that a scheduler makes for a Pod's
  # limits, which the webhooks and the quota have seen. None looks at another driver's claims.
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-claims}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
      matchConditions:
        # A claim may request nothing, and the field is then there, as null.
        - name: names-a-pools-class
          expression: >-
            has(object.spec.devices) && has(object.spec.devices.requests)
            && dyn(object.spec.devices.requests) != null && object.spec.devices.requests.exists(r,
            (has(r.exactly) && r.exactly.deviceClassName.endsWith('.gpu.deckhouse.io')) ||
            (has(r.firstAvailable) && r.firstAvailable.exists(s, s.deviceClassName.endsWith('.gpu.deckhouse.io'))))
      validations:
        # By who asks. Anyone can copy the annotation and the owner that a scheduler sets.
        - expression: request.operation != 'CREATE' || request.userInfo.username in ['system:kube-scheduler']
          reason: Forbidden
          messageExpression: >-
            'ResourceClaim ' + request.namespace + '/' + object.metadata.name
            + ' names the DeviceClass of a GPU pool, which only a scheduler may claim; request the pool in the'
            + ' resources.limits of a container. If ' + request.userInfo.username
            + ' is a scheduler, an administrator can add it to the chart value dra.schedulerUsers'
        # The owner is the one Pod that may use it.
        - expression: >-
            request.operation == 'CREATE' || !has(object.metadata.ownerReferences)
            || object.metadata.ownerReferences.all(o, has(oldObject.metadata.ownerReferences)
            && oldObject.metadata.ownerReferences.exists(p, p.uid == o.uid))
          reason: Forbidden
          messageExpression: >-
            'ResourceClaim ' + request.namespace + '/' + object.metadata.name
            + ' holds units of a GPU pool for one Pod, and cannot gain an owner; request the pool in the'
            + ' resources.limits of the other Pod'

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-claim-templates}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaimtemplates]}
      matchConditions:
        - name: names-a-pools-class
          expression: >-
            has(object.spec.spec) && has(object.spec.spec.devices) && has(object.spec.spec.devices.requests)
            && dyn(object.spec.spec.devices.requests) != null && object.spec.spec.devices.requests.exists(r,
            (has(r.exactly) && r.exactly.deviceClassName.endsWith('.gpu.deckhouse.io')) ||
            (has(r.firstAvailable) && r.firstAvailable.exists(s, s.deviceClassName.endsWith('.gpu.deckhouse.io'))))
      validations:
        - expression: "false"
          reason: Forbidden
          messageExpression: >-
            'ResourceClaimTemplate ' + request.namespace + '/' + object.metadata.name
            + ' names the DeviceClass of a GPU pool, which only a scheduler may claim; request the pool in the'
            + ' resources.limits of a container'

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-allocations}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules:
          - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
      matchConditions:
        - name: holds-a-pools-units
          expression: >-
            has(object.status) && has(object.status.allocation) && has(object.status.allocation.devices)
            && has(object.status.allocation.devices.results)
            && object.status.allocation.devices.results.exists(d, d.driver == 'gpu.deckhouse.io')
      # Each judges only what is new, so that letting go is never refused.
      validations:
        # Any other class may select our devices, if only by selecting everything.
        - expression: >-
            (has(oldObject.status) && has(oldObject.status.allocation))
            || (request.userInfo.username in ['system:kube-scheduler']
            && object.status.allocation.devices.results.all(d, d.driver != 'gpu.deckhouse.io'
            || object.spec.devices.requests.exists(r,
            r.name == d.request && has(r.exactly) && r.exactly.deviceClassName.endsWith('.gpu.deckhouse.io'))))
          reason: Forbidden
          messageExpression: >-
            'ResourceClaim ' + request.namespace + '/' + object.metadata.name
            + ' would get units of a GPU pool, which only a scheduler may allocate, through the DeviceClass of that'
            + ' pool; request the pool in the resources.limits of a container, or select another driver in the'
            + ' DeviceClass or the claim'
        - expression: >-
            !has(object.status) || !has(object.status.reservedFor) || object.status.reservedFor.all(c,
            (has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(o, o.uid == c.uid))
            || (has(oldObject.status) && has(oldObject.status.reservedFor)
            && oldObject.status.reservedFor.exists(p, p.uid == c.uid)))
          reason: Forbidden
          messageExpression: >-
            'ResourceClaim ' + request.namespace + '/' + object.metadata.name
            + ' holds units of a GPU pool for one Pod, and no other may share it; request the pool in the'
            + ' resources.limits of the other Pod'

  # After Kubernetes 1.34 every DeviceClass also answers to this name, which no rule above knows.
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: gpuplane-implicit-resources}
    spec:
      failurePolicy: Fail
      matchConstraints:
        resourceRules: [*pod-creation]
      matchConditions:
        # Such a resource needs no limit. The API server has copied each limit that lacks a request.
        - name: requests-a-pools-class
          expression: >-
            (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : []))
            .exists(c, has(c.resources) && has(c.resources.requests) && c.resources.requests.exists(k,
            k.startsWith('deviceclass.resource.kubernetes.io/') && k.endsWith('.gpu.deckhouse.io')))
      validations:
        - expression: "false"
          reason: Forbidden
          messageExpression: >-
            'Pod ' + request.namespace + '/' + object.metadata.name
            + ' requests a GPU pool by the name of its DeviceClass; request gpu.deckhouse.io/<pool>'
            + ' or cluster.gpu.deckhouse.io/<pool>'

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

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-agent-own-slices}
    spec: {policyName: gpuplane-agent-own-slices, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-claims}
    spec: {policyName: gpuplane-claims, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-claim-templates}
    spec: {policyName: gpuplane-claim-templates, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-allocations}
    spec: {policyName: gpuplane-allocations, validationActions: [Deny]}

  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: gpuplane-implicit-resources}
    spec: {policyName: gpuplane-implicit-resources, validationActions: [Deny]}
