# A worker on every node that is no edge. It reaches the node's pods as the kubelet does, from the host's network.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sandmesh-worker
  namespace: sandmesh
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sandmesh-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandmesh-worker}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/os, operator: In, values: [linux]}
                  - {key: sandmesh/edge, operator: NotIn, values: ["true"]}
      tolerations:
        - operator: Exists # sandboxes often run on tainted nodes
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
            # The controller places a pod's row on the worker that is named after its node.
            - {name: SANDMESH_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7900, path: /readyz}
            periodSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandmesh}
            - {name: invite, mountPath: /etc/sandmesh, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, hostPath: {path: /var/lib/sandmesh-worker, type: DirectoryOrCreate}}
        - {name: invite, secret: {secretName: sandmesh-worker}}
        - {name: tmp, emptyDir: {}}
