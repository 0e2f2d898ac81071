apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandmesh-kube
  namespace: sandmesh
spec:
  replicas: 2 # one leads, and the other stands by
  selector:
    matchLabels: {app.kubernetes.io/name: sandmesh-kube}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandmesh-kube}
    spec:
      serviceAccountName: sandmesh-kube
      enableServiceLinks: false
      # Its key can write every route, as an edge can. So it runs beside the edges, and not beside sandboxes.
      nodeSelector: {sandmesh/edge: "true"}
      tolerations:
        - {key: sandmesh/edge, operator: Exists}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: sandmesh-kube}
      containers:
        - name: sandmesh-kube
          image: sandmesh
          command: [/usr/bin/sandmesh-kube]
          args:
            - --api=https://sandmesh-api.sandmesh.svc:7901
            - --api-key-file=/etc/sandmesh/api-key
            - --ca-file=/etc/sandmesh/ca.pem
            - --namespace=default # each needs a RoleBinding, as at the end of rbac.yaml
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: credentials, mountPath: /etc/sandmesh, readOnly: true}
      volumes:
        - {name: credentials, secret: {secretName: sandmesh-kube}}
