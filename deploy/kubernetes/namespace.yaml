apiVersion: v1
kind: Namespace
metadata:
  name: sandmesh
  labels:
    # Edges and workers use the host's network, and keep their identity in a hostPath.
    pod-security.kubernetes.io/enforce: privileged
