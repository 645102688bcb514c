# A head, a worker and SeaweedFS on one Docker host. infra/README.md has the commands.
name: panurge

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?set it to a key of your choice}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?set it to a secret of your choice}

x-node: &node
  build:
    context: ..
    dockerfile: infra/Dockerfile
    args: {TORCH: "${TORCH:-cpu}"}
  init: true
  restart: unless-stopped
  shm_size: 2gb
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://store:8333
    AWS_DEFAULT_REGION: us-east-1
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random text}
    HF_TOKEN: ${HF_TOKEN:-}
  depends_on:
    bucket: {condition: service_completed_successfully}

services:
  store:
    image: chrislusf/seaweedfs:4.18
    command: >-
      server -dir=/data -ip=store -ip.bind=0.0.0.0 -master.telemetry=false -master.peers=none
      -master.volumeSizeLimitMB=1024 -volume.max=0 -s3 -s3.port=8333 -s3.port.iceberg=0
    environment: *keys
    restart: unless-stopped
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c, "echo 's3.bucket.create -name speech' | weed shell -master=store:9333 || true"]
    depends_on:
      store: {condition: service_healthy}

  head:
    <<: *node
    command: [/opt/panurge/infra/start-node, head, eth0, --num-cpus=0, --dashboard-host=0.0.0.0]
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["head-cache:/home/panurge/.cache"]

  worker:
    <<: *node
    command: [/opt/panurge/infra/start-node, worker, eth0, "head:6379"]
    volumes: ["worker-cache:/home/panurge/.cache"]
    # For GPUs, build with TORCH=cu132, and add:
    # gpus: all

volumes:
  store:
  head-cache:
  worker-cache:
