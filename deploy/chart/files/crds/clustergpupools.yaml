# Generated from gpuplane/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustergpupools.gpu.deckhouse.io
spec:
  group: gpu.deckhouse.io
  scope: Cluster
  names:
    kind: ClusterGPUPool
    plural: clustergpupools
    singular: clustergpupool
    shortNames:
    - cgpupool
    - cgpu
    categories:
    - gpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Unit
      type: string
      jsonPath: .spec.resource.unit
    - name: Total
      type: integer
      jsonPath: .status.capacity.total
    - name: Used
      type: integer
      jsonPath: .status.capacity.used
    - name: Available
      type: integer
      jsonPath: .status.capacity.available
    - name: Backend
      type: string
      jsonPath: .spec.backend
    - name: Configured
      type: string
      jsonPath: .status.conditions[?(@.type=="Configured")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: GPUs that Pods of any enabled namespace request as cluster.gpu.deckhouse.io/<name>.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              resource:
                type: object
                properties:
                  unit:
                    type: string
                    enum:
                    - Card
                    - MIG
                    description: 'What one unit is: a whole card, or a MIG instance.'
                  migProfile:
                    type: string
                    description: 'With MIG only: the profile, such as 1g.10gb or 1g.10gb+me.'
                    pattern: ^[1-9][0-9]*g\.[1-9][0-9]*gb([+-][a-z]+(\.[a-z]+)?)*$
                    maxLength: 63
                  slicesPerUnit:
                    type: integer
                    description: Time slices of each card or instance. Slices share its memory.
                    minimum: 1
                    maximum: 64
                    default: 1
                  maxDevicesPerNode:
                    type: integer
                    description: The most GPUs taken from one node.
                    minimum: 1
                required:
                - unit
                description: How GPUs are cut into the units that Pods request. Immutable.
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: resource is immutable; delete the pool and create it again to change it
                - rule: self.unit != 'MIG' || has(self.migProfile)
                  message: unit MIG needs a migProfile, such as 1g.10gb
                - rule: self.unit == 'MIG' || !has(self.migProfile)
                  message: migProfile goes with unit MIG only
              provider:
                type: string
                enum:
                - Nvidia
                description: The GPU vendor. Immutable.
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: provider is immutable; delete the pool and create it again to change it
                default: Nvidia
              backend:
                type: string
                enum:
                - DevicePlugin
                - DRA
                - HAMi
                description: How units reach the kubelet. Immutable.
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: backend is immutable; delete the pool and create it again to change it
                default: DevicePlugin
              nodeSelector:
                type: object
                properties:
                  matchLabels:
                    type: object
                    additionalProperties:
                      type: string
                    description: Labels that must all be present, with these values.
                  matchExpressions:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          description: The label's key.
                        operator:
                          type: string
                          description: One of In, NotIn, Exists and DoesNotExist.
                        values:
                          type: array
                          items:
                            type: string
                          description: Needed for In and NotIn; empty otherwise.
                      required:
                      - key
                      - operator
                    description: Requirements that must all hold.
                description: Only GPUs on matching nodes may join.
              deviceSelector:
                type: object
                properties:
                  include:
                    type: object
                    properties:
                      inventoryIDs:
                        type: array
                        items:
                          type: string
                        description: Values of a GPUDevice's status.inventoryID.
                      products:
                        type: array
                        items:
                          type: string
                        description: Product names, as NVML gives them.
                      pciVendors:
                        type: array
                        items:
                          type: string
                          description: Four hexadecimal digits.
                          pattern: ^[0-9a-fA-F]{4}$
                        description: PCI vendor ids, such as 10de.
                      pciDevices:
                        type: array
                        items:
                          type: string
                          description: Four hexadecimal digits.
                          pattern: ^[0-9a-fA-F]{4}$
                        description: PCI device ids, such as 2330.
                      migCapable:
                        type: boolean
                        description: Whether the GPU supports MIG.
                      migProfiles:
                        type: array
                        items:
                          type: string
                          description: A MIG profile, such as 1g.10gb.
                          pattern: ^[1-9][0-9]*g\.[1-9][0-9]*gb([+-][a-z]+(\.[a-z]+)?)*$
                          maxLength: 63
                        description: The GPU supports at least one of these.
                    description: A GPU must match every field listed here.
                  exclude:
                    type: object
                    properties:
                      inventoryIDs:
                        type: array
                        items:
                          type: string
                        description: Values of a GPUDevice's status.inventoryID.
                      products:
                        type: array
                        items:
                          type: string
                        description: Product names, as NVML gives them.
                      pciVendors:
                        type: array
                        items:
                          type: string
                          description: Four hexadecimal digits.
                          pattern: ^[0-9a-fA-F]{4}$
                        description: PCI vendor ids, such as 10de.
                      pciDevices:
                        type: array
                        items:
                          type: string
                          description: Four hexadecimal digits.
                          pattern: ^[0-9a-fA-F]{4}$
                        description: PCI device ids, such as 2330.
                      migCapable:
                        type: boolean
                        description: Whether the GPU supports MIG.
                      migProfiles:
                        type: array
                        items:
                          type: string
                          description: A MIG profile, such as 1g.10gb.
                          pattern: ^[1-9][0-9]*g\.[1-9][0-9]*gb([+-][a-z]+(\.[a-z]+)?)*$
                          maxLength: 63
                        description: The GPU supports at least one of these.
                    description: A GPU must match no field listed here.
                description: Only matching GPUs may join.
              deviceAssignment:
                type: object
                properties:
                  requireAnnotation:
                    type: boolean
                    description: Never take a GPU automatically.
                  autoApproveSelector:
                    type: object
                    properties:
                      matchLabels:
                        type: object
                        additionalProperties:
                          type: string
                        description: Labels that must all be present, with these values.
                      matchExpressions:
                        type: array
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              description: The label's key.
                            operator:
                              type: string
                              description: One of In, NotIn, Exists and DoesNotExist.
                            values:
                              type: array
                              items:
                                type: string
                              description: Needed for In and NotIn; empty otherwise.
                          required:
                          - key
                          - operator
                        description: Requirements that must all hold.
                    description: Take approved GPUs whose labels, or whose node's, match. An empty selector takes
                      none.
                description: Whether GPUs join without being annotated.
              scheduling:
                type: object
                properties:
                  strategy:
                    type: string
                    enum:
                    - Spread
                    - BinPack
                    description: A soft preference added to the pool's Pods.
                  topologyKey:
                    type: string
                    description: 'The node label that the strategy works on. Unset: the zone for Spread, the node
                      for BinPack.'
                    pattern: ^(([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                    maxLength: 253
                  taintsEnabled:
                    type: boolean
                    description: Taint the nodes that host this pool.
                    default: true
                  taints:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          description: The taint's key.
                          pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          maxLength: 253
                        value:
                          type: string
                          description: The taint's value.
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                        effect:
                          type: string
                          description: NoSchedule or PreferNoSchedule.
                          maxLength: 16
                          x-kubernetes-validations:
                          - rule: self in ['NoSchedule', 'PreferNoSchedule']
                            message: use NoSchedule or PreferNoSchedule; a pool never evicts Pods, so NoExecute
                              is refused
                          default: NoSchedule
                      required:
                      - key
                    description: More taints, for nodes that host this pool alone. ClusterGPUPool only.
                    maxItems: 16
                  schedulerName:
                    type: string
                    description: The scheduler for Pods that name none.
                    pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)?$
                    maxLength: 253
                description: Taints, and hints for the scheduler.
                default: {}
            required:
            - resource
            description: Which GPUs may join, and how they are served.
          status:
            type: object
            properties:
              capacity:
                type: object
                properties:
                  total:
                    type: integer
                    description: Units of all members, whatever their health or load.
                  used:
                    type: integer
                    description: Units requested by Pods that are bound to a node and not finished.
                  available:
                    type: integer
                    description: total minus used, and at least 0.
                description: The pool's size and use, for display.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      description: The aspect that the condition describes.
                      maxLength: 316
                    status:
                      type: string
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                      description: The cause, as one word for programs.
                      maxLength: 1024
                    lastTransitionTime:
                      type: string
                      description: When the status last changed.
                      format: date-time
                    message:
                      type: string
                      description: The cause and the remedy, for people.
                      maxLength: 32768
                    observedGeneration:
                      type: integer
                      description: The generation that this was worked out from.
                      minimum: 0
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                description: What holds for this object now, and why.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            description: The pool as the controllers see it.
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: 'a pool''s name has at most 63 characters: it is a resource name and a label too'
