# Turns on the workers' egress service, which sandmesh.egress and sandmesh.network need. It is for a
# CNI that routes to each pod's veth through the node's netfilter. docs/guides/kubernetes.md says more.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: sandmesh-worker, namespace: sandmesh}
      spec:
        template:
          spec:
            containers:
              - name: sandmesh
                env:
                  # Set this to a range that only sandboxes have, and never to that of all pods: an address in it without a row reaches nothing.
                  - {name: SANDMESH_EGRESS_NETWORKS, value: 198.18.0.0/16}
                resources:
                  requests: {cpu: 200m, memory: 256Mi}
