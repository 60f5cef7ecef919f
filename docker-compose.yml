# `docker compose up` gives a durable server on 127.0.0.1:50051, with HTTP and the console on 127.0.0.1:8080.
# Both are open to every user of this machine.
# docker-compose.secure.yml adds tokens and TLS. docs/deploy.md describes the profiles and the variables.
name: tensorsift

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-cpu-image: &cpu-image
  image: ${TENSORSIFT_IMAGE:-tensorsift:cpu}
  build: &build
    context: .
    dockerfile: deploy/Dockerfile
    target: cpu
    args: [BASE, VECTOR_LEVELS]

x-server: &server
  <<: *confined
  command: [serve, --no-auth]
  environment: &listeners
    TENSORSIFT_HTTP_LISTEN: 0.0.0.0:8080
    TENSORSIFT_HTTP_HOST: server gpu gateway # The services' names, by which other containers call them.
    TENSORSIFT_METRICS_LISTEN: 0.0.0.0:9464
  mem_limit: ${TENSORSIFT_MEMORY_LIMIT:-4g} # The server's memory budget is half of this limit.
  stop_grace_period: 30s # On SIGTERM, running calls get 20 s to finish.
  restart: unless-stopped

x-ray-node: &ray-node
  <<: *confined
  profiles: [ray]
  image: tensorsift:ray
  build:
    <<: *build
    target: ray
  init: true
  environment: &ray-environment
    TENSORSIFT_RAY: ray-head:6379
  volumes: ["ray-token:/var/lib/ray", "cluster-data:/var/lib/tensorsift/data"]
  networks: [ray]
  shm_size: 1g # Ray's object store, which large messages pass through.
  mem_limit: ${TENSORSIFT_MEMORY_LIMIT:-4g}
  restart: unless-stopped

services:
  server:
    <<: [*server, *cpu-image]
    environment:
      <<: *listeners
      TENSORSIFT_SOCKET: /run/tensorsift/socket
    volumes: ["data:/var/lib/tensorsift", "socket:/run/tensorsift"]
    ports:
      - 127.0.0.1:${TENSORSIFT_PORT:-50051}:50051
      - 127.0.0.1:${TENSORSIFT_HTTP_PORT:-8080}:8080
      - 127.0.0.1:${TENSORSIFT_METRICS_PORT:-9464}:9464

  gpu:
    <<: *server
    profiles: [gpu]
    image: tensorsift:cuda
    build:
      <<: *build
      target: cuda
    command: [serve, --no-auth, --device, cuda]
    volumes: ["gpu-data:/var/lib/tensorsift"]
    ports:
      - 127.0.0.1:${TENSORSIFT_GPU_PORT:-50052}:50051
      - 127.0.0.1:${TENSORSIFT_GPU_HTTP_PORT:-8081}:8080
      - 127.0.0.1:${TENSORSIFT_GPU_METRICS_PORT:-9465}:9464
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  ray-head:
    <<: *ray-node
    command: [head]
    volumes: ["ray-token:/var/lib/ray"]
    healthcheck: {disable: true}

  ray-worker:
    <<: *ray-node
    command: [worker, --num-cpus=1] # One shard, whose budget is half of the container's memory.
    healthcheck: {disable: true}
    depends_on: [ray-head]
    deploy: {replicas: 3} # One is a spare, for the shard of a worker that is down.

  gateway:
    <<: *ray-node
    command: [gateway, --no-auth, --shards, "2"]
    environment:
      <<: [*ray-environment, *listeners]
    networks: [ray, gateway]
    ports:
      - 127.0.0.1:${TENSORSIFT_GATEWAY_PORT:-50053}:50051
      - 127.0.0.1:${TENSORSIFT_GATEWAY_HTTP_PORT:-8082}:8080
      - 127.0.0.1:${TENSORSIFT_GATEWAY_METRICS_PORT:-9466}:9464
    depends_on: [ray-worker]
    stop_grace_period: 30s

  demo:
    <<: *confined
    profiles: [demo]
    image: ${TENSORSIFT_IMAGE:-tensorsift:cpu} # The server's image, which is built first.
    pull_policy: never
    # A sidecar: it runs as the server's user, shares its socket, and needs no network.
    command: [demo, --server, "local:/run/tensorsift/socket"]
    volumes: ["socket:/run/tensorsift"]
    network_mode: none
    healthcheck: {disable: true}
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v2.53.3}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: ${GRAFANA_IMAGE:-grafana/grafana:11.6.0}
    environment: # Anonymous viewing only, so that no account exists with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tensorsift.json
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    cap_drop: [ALL]
    restart: unless-stopped

networks:
  ray: {internal: true} # Whoever reaches Ray's ports can run code on its nodes.
  gateway: {}

volumes:
  cluster-data:
  data:
  gpu-data:
  prometheus:
  ray-token:
  socket:
