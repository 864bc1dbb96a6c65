# JOULEWIRE_TOKEN=... docker compose up              the server, on a CPU
# JOULEWIRE_TOKEN=... docker compose up gpu          or on an NVIDIA GPU
# JOULEWIRE_TOKEN=... docker compose up rapl         or on a CPU whose energy counters it reads
# JOULEWIRE_TOKEN=... RAY_AUTH_TOKEN=... docker compose up cluster    or on two Ray nodes
# Add `prometheus` to the list of services to scrape it. The four servers share one port.

name: joulewire

x-server: &server
  build:
    context: .
    dockerfile: docker/Dockerfile
  environment: &environment
    JOULEWIRE_TOKEN: ${JOULEWIRE_TOKEN:?set JOULEWIRE_TOKEN to a long random secret}
  ports:
    - 127.0.0.1:8470:8470
  networks:
    default:
      aliases: [joulewire]
  volumes:
    - data:/data
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 5m  # the default deadline, so that running jobs can finish

x-ray-node: &ray-node
  <<: *server
  profiles: [cluster]
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      EXTRA: ray
  environment: &ray-environment
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-}
    RAY_USAGE_STATS_ENABLED: "0"
  ports: []
  networks: [ray]
  volumes: []
  shm_size: 2gb  # holds Ray's object store
  init: true  # reaps the processes of killed workers

services:
  joulewire: *server

  gpu:
    <<: *server
    profiles: [gpu]
    build:
      context: .
      dockerfile: docker/Dockerfile
      args:
        EXTRA: cuda
    environment:
      <<: *environment
      JOULEWIRE_DEVICE: gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  rapl:
    <<: *server
    profiles: [rapl]
    environment:
      <<: *environment
      JOULEWIRE_POWERCAP_DIR: /host/sys/class/powercap
    volumes:
      - data:/data
      - /sys/class/powercap:/host/sys/class/powercap:ro
      - /sys/devices/virtual/powercap:/host/sys/devices/virtual/powercap:ro
    # The host's group that may read the counters; see docs/energy.md.
    group_add: ["${JOULEWIRE_RAPL_GROUP:-10001}"]

  ray-head:
    <<: *ray-node
    entrypoint: [sh, -c]
    command:
      - >-
        : "$${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to another long random secret}";
        exec ray start --block --head --port=6379 --num-cpus=0 --include-dashboard=false
        --object-store-memory=100000000
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('ray-head', 6379))"]

  ray-worker:
    <<: *ray-node
    entrypoint: [ray, start, --block, "--address=ray-head:6379"]
    command: [--object-store-memory=2000000000]
    depends_on: [ray-head]
    healthcheck:
      disable: true
    deploy:
      replicas: 2

  cluster:
    <<: *ray-node
    environment:
      <<: [*environment, *ray-environment]
    # Ray's driver must run on a node, so the container is one that takes no work.
    entrypoint: [sh, -c]
    command:
      - >-
        while sleep 1; do
        ray start --block --address=ray-head:6379 --num-cpus=0 --object-store-memory=2000000000;
        done &
        exec joulewire serve --ray=ray-head:6379
    depends_on: [ray-head, ray-worker]
    ports:
      - 127.0.0.1:8470:8470
    networks:
      default:
        aliases: [joulewire]
      ray:
    volumes:
      - data:/data

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./docker/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets: [token]
    cap_drop: [ALL]
    restart: unless-stopped

networks:
  ray:
    internal: true  # whoever reaches Ray's ports with its token can run any code

secrets:
  token:
    environment: JOULEWIRE_TOKEN

volumes:
  data:
  metrics:
