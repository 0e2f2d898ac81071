apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandmesh-kube
  namespace: sandmesh
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandmesh-kube-election
  namespace: sandmesh
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [sandmesh-kube], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandmesh-kube-election
  namespace: sandmesh
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandmesh-kube-election}
subjects:
  - {kind: ServiceAccount, name: sandmesh-kube, namespace: sandmesh}
---
# The UID of kube-system marks the controller's rows, so that it touches none of another cluster's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandmesh-kube-identity
rules:
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandmesh-kube-identity
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandmesh-kube-identity}
subjects:
  - {kind: ServiceAccount, name: sandmesh-kube, namespace: sandmesh}
---
# What the controller may do in a namespace that it serves. admission.yaml narrows the patches.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandmesh-kube
rules:
  - {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  # It asks only for Secrets of the type sandmesh/token, but RBAC cannot say that.
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandmesh-kube
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sandmesh-kube}
subjects:
  - {kind: ServiceAccount, name: sandmesh-kube, namespace: sandmesh}
