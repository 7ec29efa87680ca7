apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, deployment.yaml, service.yaml]
# The generated name changes with the content, so a new config rolls the pods.
configMapGenerator:
  - name: llmproxy
    files: [llmproxy.yaml]
# Build the Dockerfile, push the image to your registry, and name it here.
images:
  - {name: llmproxy, newName: registry.example.com/llmproxy, newTag: latest}
