# Needs the wildcard certificate in the TLS secret keyrelay-tls, and the image in a registry of yours.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keyrelay
spec:
  # Without --cluster, a second relay would not know the first one's hosts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: keyrelay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keyrelay
    spec:
      automountServiceAccountToken: false
      # The Service would add KEYRELAY_* variables, and that prefix belongs to the relay's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 25
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would make the stored keys readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
        sysctls:
          - { name: net.ipv4.ip_unprivileged_port_start, value: "443" }
      containers:
        - name: relay
          image: registry.example.com/keyrelay:0.1.0
          env:
            - { name: KEYRELAY_HOSTNAME, value: relay.example.com }
            - { name: KEYRELAY_LISTEN, value: "0.0.0.0:443" }
            - { name: KEYRELAY_ADMIN_LISTEN, value: "0.0.0.0:9464" }
            - { name: KEYRELAY_TLS_CERT_FILE, value: /etc/keyrelay/tls.crt }
            - { name: KEYRELAY_TLS_KEY_FILE, value: /etc/keyrelay/tls.key }
            - { name: KEYRELAY_LOG_FORMAT, value: json }
          ports:
            - { name: https, containerPort: 443 }
            - { name: admin, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            # The default budgets for queues, unread answers and events add up to 2.5 GiB.
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: state, mountPath: /var/lib/keyrelay }
            - { name: tls, mountPath: /etc/keyrelay, readOnly: true }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: keyrelay-state }
        - name: tls
          secret: { secretName: keyrelay-tls, defaultMode: 288 } # 0440
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: keyrelay-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: keyrelay
spec:
  type: LoadBalancer
  # Keeps callers' addresses, by which the relay limits rates.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: keyrelay
  ports:
    - { name: https, port: 443, targetPort: https }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: keyrelay
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: keyrelay
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: https
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: admin
