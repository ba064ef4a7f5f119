# An application and nginx, with the agent as their sidecar. It needs Kubernetes 1.29 or newer.
# Put your own images in place of the two at registry.example.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-nginx
data:
  default.conf: |
    proxy_cache_path /var/cache/pages levels=1:2 keys_zone=pages:10m use_temp_path=off;
    server {
        listen 8080;
        location / {
            proxy_pass http://127.0.0.1:8000;
            proxy_cache pages;
            proxy_cache_key $scheme$host$request_uri;
            proxy_cache_valid 200 1h;
        }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop}
    spec:
      # One user for all, since nginx lets no other into its cache.
      securityContext: {runAsNonRoot: true, runAsUser: 101, fsGroup: 101}
      initContainers:
        # A sidecar: it starts before the others, and stops after them.
        - name: distrib
          image: registry.example/distrib
          restartPolicy: Always
          env:
            - name: DISTRIB_URL
              valueFrom:
                secretKeyRef: {name: distrib, key: url}
            - name: DISTRIB_CONFIG_TOML
              value: |
                instance = { ephemeral = true, labels = { app = "shop" } }
                handlers.clearCache.steps = [
                  { memory = "/run/distrib/memory" },
                  { nginx = "/var/cache/pages", key = "$scheme$host$request_uri" },
                ]
          startupProbe:
            exec: {command: [distrib, ready]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          volumeMounts:
            - {name: state, mountPath: /var/lib/distrib}
            - {name: memory, mountPath: /run/distrib}
            - {name: pages, mountPath: /var/cache/pages}
      containers:
        - name: shop
          image: registry.example/shop
          volumeMounts:
            - {name: memory, mountPath: /run/distrib, readOnly: true}
        - name: nginx
          image: docker.io/nginxinc/nginx-unprivileged:stable
          ports:
            - containerPort: 8080
          volumeMounts:
            - {name: pages, mountPath: /var/cache/pages}
            - {name: nginx, mountPath: /etc/nginx/conf.d}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory}}
        - {name: pages, emptyDir: {}}
        - {name: nginx, configMap: {name: shop-nginx}}
