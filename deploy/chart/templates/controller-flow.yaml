# Otherwise the Lease's renewals would queue with the leader's own writes and the whole fleet's requests,
# and a busy API server would cost it the leadership just when there is most to do.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "gpuplane.clusterMetadata" (list . "controller") | nindent 2 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 250
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gpuplane-controller, namespace: {{ quote .Release.Namespace }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, patch]
          namespaces: [{{ quote .Release.Namespace }}]
