apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, scaledobject.yaml]
configMapGenerator:
  - name: llmproxy
    behavior: replace
    files: [llmproxy.yaml]
