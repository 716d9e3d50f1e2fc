# NOT RUN: these containers have never been started. See docs/guides/deployment.md.
name: triptych

services:
  engine:
    build: ..
    init: true
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    # Ray's object store, through which work moves between the stages.
    shm_size: 8gb
    # Longer than --grace.
    stop_grace_period: 40s
    environment:
      TRIPTYCH_API_KEY: ${API_KEY:?choose one}
      TRIPTYCH_ADMIN_API_KEY: ${ADMIN_KEY:?choose one}
      TRIPTYCH_BROKER: amqp://triptych:${BROKER_PASSWORD:?choose one, of letters and digits}@broker
      TRIPTYCH_MODEL: ${MODEL:-}
      TRIPTYCH_LOG_FORMAT: json
      HF_TOKEN:
    volumes: ["engine:/data"]
    depends_on: [broker]
    # With NVIDIA's container toolkit:
    # gpus: all

  broker:
    image: rabbitmq:3
    # Its data is filed under its host's name.
    hostname: broker
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: triptych
      RABBITMQ_DEFAULT_PASS: ${BROKER_PASSWORD}
    volumes: ["broker:/var/lib/rabbitmq"]

  prometheus:
    image: prom/prometheus
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [api-key]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro", "prometheus:/prometheus"]

secrets:
  api-key: {environment: API_KEY}

volumes: {engine: , broker: , prometheus: }
