apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolcell

resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - egress.yaml

images:
  - name: toolcell
    newName: registry.example.com/toolcell
    newTag: 0.1.0

# The generated name holds a digest of the files, so a changed policy rolls the replicas.
configMapGenerator:
  - name: toolcell-policies
    files: [orders.toml]
