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
  # Only the `kubernetes` activator needs this rule. Narrow it with resourceNames, or remove it.
  - apiGroups: [apps]
    resources: [deployments/scale, statefulsets/scale]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: llmproxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: llmproxy}
subjects:
  - {kind: ServiceAccount, name: llmproxy}
