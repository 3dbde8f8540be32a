# A fleet on one machine. docs/deployment.md explains it, and lists the settings that .env can hold.
#
#   printf 'BLOCKPORT_%s=%s\n' DATABASE_PASSWORD "$(openssl rand -hex 24)" \
#       S3_SECRET_ACCESS_KEY "$(openssl rand -hex 24)" > .env
#   docker compose run --rm api token create admin --rights admin --all-owners
#   docker compose up --detach --scale worker=3

name: blockport

x-blockport: &blockport
  build:
    context: .
    target: cpu
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  env_file:
    - path: .env
      required: false
  environment:
    BLOCKPORT_PORT: 8000
    BLOCKPORT_DATABASE_URL: postgresql://blockport@postgres:5432/blockport
    BLOCKPORT_DATABASE_PASSWORD: &password ${BLOCKPORT_DATABASE_PASSWORD:?make .env as the top of docker-compose.yml shows}
    BLOCKPORT_BUCKET: s3://blockport
    BLOCKPORT_S3_ENDPOINT: http://store:8333
    BLOCKPORT_S3_ACCESS_KEY_ID: blockport
    BLOCKPORT_S3_SECRET_ACCESS_KEY: &key ${BLOCKPORT_S3_SECRET_ACCESS_KEY:?make .env as the top of docker-compose.yml shows}
  volumes:
    - scratch:/data
  depends_on:
    postgres:
      condition: service_healthy
    store:
      condition: service_healthy
  init: true
  restart: unless-stopped
  # Longer than BLOCKPORT_DRAIN_SECONDS.
  stop_grace_period: 90s

services:
  api:
    <<: *blockport
    command: [serve, --no-worker]
    ports:
      - ${API_ADDRESS:-127.0.0.1:8000}:8000

  worker:
    <<: *blockport
    command: [worker, --queue, cpu]

  gpu-worker:
    <<: *blockport
    profiles: [gpu]
    build:
      context: .
      target: cuda
    command: [worker, --queue, gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: blockport
      POSTGRES_PASSWORD: *password
      POSTGRES_DB: blockport
    command: [postgres, -c, max_connections=300]
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      # Over TCP, which the temporary server of the first start does not answer.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, blockport]
      interval: 3s
      retries: 40
    restart: unless-stopped

  store:
    image: chrislusf/seaweedfs:4.18
    environment:
      AWS_ACCESS_KEY_ID: blockport
      AWS_SECRET_ACCESS_KEY: *key
    # Only the S3 port asks for the key, so the others stay inside the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    volumes:
      - store:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 40
    restart: unless-stopped

volumes:
  database:
  scratch:
  store:
