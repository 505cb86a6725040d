# `executor serve` in the cluster, with a pod for each sandbox. Apply rbac.yaml first, and make the tokens:
#
#   kubectl -n executor create secret generic executor-tokens \
#       --from-literal run.token="$(openssl rand -hex 32)" --from-literal approve.token="$(openssl rand -hex 32)"
#
# Replace SANDBOX_IMAGE with the sandboxes' image, and SERVER_IMAGE with the one built from ./Dockerfile.
apiVersion: v1
kind: ConfigMap
metadata:
  name: executor-policy
  namespace: executor
data:
  policy.toml: |
    version = 1

    [sandbox]
    image = "SANDBOX_IMAGE"

    [kubernetes]
    namespace = "executor-sandboxes"
---
# The workspaces, with the journal that undoes their changes, and the evidence.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: executor-data
  namespace: executor
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
  namespace: executor
spec:
  # A named sandbox lives in one process, so there is never a second.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: executor }
  template:
    metadata:
      labels: { app.kubernetes.io/name: executor }
    spec:
      serviceAccountName: executor
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would change the mode of every file in the workspaces.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: prepare
          image: SERVER_IMAGE
          command:
            - sh
            - -ec
            - |
              mkdir -p /data/workspaces/default
              umask 077
              mkdir -p /data/state/service-v1
              ln -sf /etc/executor-tokens/run.token /etc/executor-tokens/approve.token /data/state/service-v1
          securityContext: &hardened
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: &resources
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 4Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
      containers:
        - name: executor
          image: SERVER_IMAGE
          args:
            - serve
            - --runtime=kubernetes
            - --policy=/etc/executor/policy.toml
            - --workspace=/data/workspaces/default
            - --root=/data/workspaces
            - --http=0.0.0.0:8080
            - --allow-host=executor.executor
            - --allow-host=executor.executor.svc
            - --allow-host=executor.executor.svc.cluster.local
          env:
            - { name: EXECUTOR_HOME, value: /data/state }
          ports:
            - { name: http, containerPort: 8080 }
          readinessProbe:
            httpGet: &health
              path: /health
              port: http
              # The service refuses a Host that is not one of its names, as the pod's address is.
              httpHeaders: [{ name: Host, value: localhost }]
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext: *hardened
          resources: *resources
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: policy, mountPath: /etc/executor, readOnly: true }
            - { name: tokens, mountPath: /etc/executor-tokens, readOnly: true }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: executor-data }
        - name: tmp
          emptyDir: {}
        - name: policy
          configMap: { name: executor-policy }
        - name: tokens
          secret:
            secretName: executor-tokens
            defaultMode: 0440
            # Named, so that a Secret that lacks one stops the pod.
            items:
              - { key: run.token, path: run.token }
              - { key: approve.token, path: approve.token }
---
# Plain HTTP: put TLS before it if the cluster's network is not trusted.
apiVersion: v1
kind: Service
metadata:
  name: executor
  namespace: executor
spec:
  selector: { app.kubernetes.io/name: executor }
  ports:
    - { name: http, port: 80, targetPort: http }
