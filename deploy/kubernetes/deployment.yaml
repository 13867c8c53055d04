apiVersion: apps/v1
kind: Deployment
metadata:
  name: toolcell
  labels: { app.kubernetes.io/name: toolcell }
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: toolcell }
  template:
    metadata:
      labels: { app.kubernetes.io/name: toolcell }
    spec:
      automountServiceAccountToken: false
      # The Service named toolcell would otherwise set TOOLCELL_PORT to a tcp:// address.
      enableServiceLinks: false
      # The preStop sleep, the drain, and 20 s to close the tool servers and flush the store.
      terminationGracePeriodSeconds: 95
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: toolcell }
      containers:
        - name: toolcell
          image: toolcell
          args: [serve]
          ports:
            - { name: http, containerPort: 8080 }
          env:
            - { name: TOOLCELL_POLICY, value: /etc/toolcell }
            - { name: TOOLCELL_MODEL_URL, value: "http://vllm.vllm.svc:8000/v1" }
            # Below the limit, so that the service stops one run before the kernel kills them all.
            - { name: TOOLCELL_MAX_MEMORY, value: 3GiB }
            # Above the longest timeout of any policy.
            - { name: TOOLCELL_DRAIN, value: 65s }
            # Named one by one: without the store's URL, each replica would keep its own records.
            - name: TOOLCELL_STORE
              valueFrom:
                secretKeyRef: { name: toolcell, key: TOOLCELL_STORE }
            - name: TOOLCELL_SECRET
              valueFrom:
                secretKeyRef: { name: toolcell, key: TOOLCELL_SECRET }
          # Whatever else it holds: the model's key, and the variables that policies name.
          envFrom:
            - secretRef: { name: toolcell }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { cpu: "4", memory: 4Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          # Not /readyz: a restart cannot mend the database, and would lose the queued records.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          lifecycle:
            # New runs are refused from SIGTERM on, so the proxies get time to drop this pod first.
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: policies, mountPath: /etc/toolcell, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: policies
          configMap: { name: toolcell-policies }
        - name: tmp
          emptyDir: { sizeLimit: 64Mi }
