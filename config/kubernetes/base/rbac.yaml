apiVersion: v1
kind: ServiceAccount
metadata:
  name: llmproxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: llmproxy
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Only the `kubernetes` activator needs these two rules. Narrow them with resourceNames, or remove them.
  - apiGroups: [apps]
    resources: [deployments/scale, statefulsets/scale]
    verbs: [get, patch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets/scale]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: llmproxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: llmproxy}
subjects:
  - {kind: ServiceAccount, name: llmproxy}
