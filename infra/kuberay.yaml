# A Ray cluster for Panurge, under the KubeRay operator. infra/README.md has the commands, and makes the secret.
# Push the image of infra/Dockerfile where the cluster can pull it, and name it below.
apiVersion: v1
kind: ConfigMap
metadata:
  name: panurge-ray
data:
  # With this file in its home, Ray does not query cloud metadata addresses.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: panurge
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true", object-store-memory: "268435456"}
    template:
      spec:
        containers:
          - name: head
            image: &image panurge:0.10.0
            envFrom: &secret
              - secretRef: {name: panurge}
            env: &variables
              - {name: RAY_AUTH_MODE, value: token}
              # The operator's init container gets `env`, and not `envFrom`.
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: panurge, key: RAY_AUTH_TOKEN}}}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:1"}
              - {name: NCCL_SOCKET_IFNAME, value: eth0}
              - {name: GLOO_SOCKET_IFNAME, value: eth0}
              # Below the size of the cache's volume, past which Kubernetes would evict the pod.
              - {name: PANURGE_CACHE_GB, value: "150"}
            resources:
              limits: {cpu: "4", memory: 24Gi}
            volumeMounts: &mounts
              - {name: cache, mountPath: /home/panurge/.cache}
              - {name: ray, mountPath: /home/panurge/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes: &volumes
          - name: cache
            emptyDir: {sizeLimit: 200Gi}
          - name: ray
            configMap: {name: panurge-ray}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {object-store-memory: "268435456"}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              envFrom: *secret
              env: *variables
              resources:
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
              volumeMounts: *mounts
          volumes: *volumes
---
# A trial's workers do not authenticate each other, so only this cluster's pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: panurge-workers
spec:
  podSelector:
    matchLabels: {ray.io/cluster: panurge, ray.io/node-type: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: panurge}
