# Edges, a worker on every other node, and the controller. docs/guides/kubernetes.md says what to change here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - edge.yaml
  - worker.yaml
  - controller.yaml
  - rbac.yaml
  - admission.yaml
# For sandmesh.egress and sandmesh.network, set the sandboxes' range in egress/kustomization.yaml, and add:
# components: [egress]
images:
  - name: sandmesh
    newName: registry.example.com/sandmesh
    newTag: latest
configMapGenerator:
  # The environment of the edges and the workers. Any config key may be set, such as SANDMESH_FORWARDER_NETWORKS.
  - name: sandmesh
    namespace: sandmesh
    literals:
      - SANDMESH_REGION=default
