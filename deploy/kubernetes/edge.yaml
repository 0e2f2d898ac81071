# An edge on each node with the label sandmesh/edge. It holds the mesh's secrets, so taint those nodes to keep sandboxes off them.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sandmesh-edge
  namespace: sandmesh
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sandmesh-edge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandmesh-edge}
    spec:
      nodeSelector: {sandmesh/edge: "true"}
      tolerations:
        - {key: sandmesh/edge, operator: Exists}
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 45 # above stop.drain_timeout
      containers:
        - name: sandmesh
          image: sandmesh
          command: [/usr/bin/sandmesh, run]
          envFrom:
            - configMapRef: {name: sandmesh}
          env:
            - {name: SANDMESH_DIR, value: /var/lib/sandmesh}
            - {name: SANDMESH_JOIN_TOKEN_FILE, value: /etc/sandmesh/invite}
            - {name: SANDMESH_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SANDMESH_NAME, value: edge-$(NODE_NAME)}
            - {name: SANDMESH_API_LISTEN, value: ":7901"}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7900, path: /readyz}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi} # edge.max_memory is half of this
          securityContext:
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandmesh}
            - {name: invite, mountPath: /etc/sandmesh, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, hostPath: {path: /var/lib/sandmesh-edge, type: DirectoryOrCreate}}
        - {name: invite, secret: {secretName: sandmesh-edge}}
        - {name: tmp, emptyDir: {}}
---
# The mesh's API, for the controller.
apiVersion: v1
kind: Service
metadata:
  name: sandmesh-api
  namespace: sandmesh
spec:
  selector: {app.kubernetes.io/name: sandmesh-edge}
  sessionAffinity: ClientIP # a node shows a client its own writes, and an event's cursor is good on one node
  ports:
    - {name: https, port: 7901}
