# See docs/operations.md. Only the two web pages are published, and only on loopback.

x-service: &service
  image: linfold
  pull_policy: never
  init: true
  restart: unless-stopped

x-patience: &patience
  interval: 10s
  timeout: 10s
  start_period: 120s

x-fetch: &fetch import sys, urllib.request; urllib.request.urlopen(sys.argv[1])

# Passed on if they are set.
x-storage: &storage
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: linfold
      POSTGRES_PASSWORD: &database-password ${POSTGRES_PASSWORD:?set it in docker/.env}
      POSTGRES_DB: prefect
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *patience
      # Over TCP, which the image opens only once the databases are made.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=linfold, --dbname=prefect]

  prefect:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      PGPASSWORD: *database-password
      PREFECT_HOME: /var/lib/prefect
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://linfold@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: &prefect-login linfold:${PREFECT_PASSWORD:?set it in docker/.env}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /var/lib/prefect/ui
      # In memory, a restart would forget which run holds a schedule's only slot.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/var/lib/prefect"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:4200/api/health"]

  mlflow:
    <<: *service
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --allowed-hosts=mlflow:5000,127.0.0.1:5000,localhost:5000
      - --artifacts-destination=/var/lib/mlflow
    environment:
      PGPASSWORD: *database-password
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://linfold@postgres:5432/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["artifacts:/var/lib/mlflow"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:5000/health"]

  dask-scheduler:
    <<: *service
    command: [dask, scheduler, --host=0.0.0.0, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:8787"]
    environment:
      # A run without workers fails, and is tried again, instead of blocking its schedule for ever.
      DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT: 10 minutes
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8787/health"]

  dask-worker:
    <<: *service
    command: [dask, worker, "tcp://dask-scheduler:8786", --nthreads=1, "--dashboard-address=127.0.0.1:8790"]
    environment: *storage
    volumes:
      - &data ${LINFOLD_DATA:?set it in docker/.env}:/data:ro
    depends_on:
      dask-scheduler: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8790/health"]

  prefect-worker:
    <<: *service
    command: [prefect, worker, start, --pool=linfold, --type=process, --with-healthcheck]
    environment:
      <<: *storage
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: *prefect-login
      PREFECT_UI_URL: http://127.0.0.1:4200
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8080"
    volumes:
      - *data
      - home:/var/lib/linfold
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8080/health"]

volumes:
  postgres:
  prefect:
  artifacts:
  home:
