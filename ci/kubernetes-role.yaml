# The least that pytest-neuron needs in its namespace:
#   kubectl apply -n NAMESPACE -f ci/kubernetes-role.yaml
# It makes a service account that has these rights. Bind the Role to anyone else who runs tests.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pytest-neuron}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Kubernetes 1.35 asks for create as well as get.
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  # For tokens and copied files. No Secret can be read through the API.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  # For the reason why a pod is still pending.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # For the empty Job that owns all the rest, and takes it along when the run dies.
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
  # For DRA. A cluster that has only the device plugin can do without.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [create]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pytest-neuron}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pytest-neuron}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pytest-neuron}
subjects: [{kind: ServiceAccount, name: pytest-neuron}]
