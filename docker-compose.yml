# JOULEWIRE_TOKEN=... docker compose up              the server, on a CPU
# JOULEWIRE_TOKEN=... docker compose up gpu          or on an NVIDIA GPU
# JOULEWIRE_TOKEN=... docker compose up rapl         or on a CPU whose energy counters it reads
# Add `prometheus` to the list of services to scrape it. The three servers share one port.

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

secrets:
  token:
    environment: JOULEWIRE_TOKEN

volumes:
  data:
  metrics:
