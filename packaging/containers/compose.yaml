# Two replicas of an application, each with an agent beside it. In this folder:
#   docker compose up --build --detach
#   curl -X POST localhost:8001/12 && curl localhost:8002

x-common: &common
  image: distrib
  pull_policy: never
  read_only: true
  environment:
    DISTRIB_URL: postgresql://shop:example@db/shop
    DISTRIB_CONFIG_TOML: |
      instance.ephemeral = true
      handlers.clearCache.memory = true

x-agent: &agent
  <<: *common
  restart: unless-stopped
  stop_grace_period: 30s
  tmpfs: ["/var/lib/distrib:mode=1777"]
  healthcheck: {test: [CMD, distrib, ready], interval: 5s}
  depends_on:
    migrate: {condition: service_completed_successfully}

x-web: &web
  <<: *common
  init: true
  entrypoint: [python, /shop.py]

services:
  db:
    image: docker.io/library/postgres:17
    environment: {POSTGRES_USER: shop, POSTGRES_PASSWORD: example}
    healthcheck: {test: [CMD, pg_isready, --host=127.0.0.1], interval: 1s, retries: 60}

  migrate:
    <<: *common
    build: {context: ../.., dockerfile: packaging/containers/Containerfile}
    command: [migrate]
    depends_on:
      db: {condition: service_healthy}

  # Each pair shares a memory file of its own.
  agent-1:
    <<: *agent
    hostname: web-1
    volumes: ["memory-1:/run/distrib"]
  web-1:
    <<: *web
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["memory-1:/run/distrib:ro", "./shop.py:/shop.py:ro"]
    depends_on:
      agent-1: {condition: service_healthy}

  agent-2:
    <<: *agent
    hostname: web-2
    volumes: ["memory-2:/run/distrib"]
  web-2:
    <<: *web
    ports: ["127.0.0.1:8002:8000"]
    volumes: ["memory-2:/run/distrib:ro", "./shop.py:/shop.py:ro"]
    depends_on:
      agent-2: {condition: service_healthy}

volumes:
  memory-1:
  memory-2:
