# Optional. With leave to list the nodes, pytest-neuron skips a test that no node could run, and
# picks a family for a test that names none. Put your namespace in the last line.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pytest-neuron-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # Under DRA, these say which devices a node has.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pytest-neuron-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pytest-neuron-nodes}
subjects: [{kind: ServiceAccount, name: pytest-neuron, namespace: NAMESPACE}]
