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

x-dask-security: &dask-security
  # Every user of the host can reach a container's ports, so Dask admits only the certificate in its volume.
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "true"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /var/lib/dask/tls.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /var/lib/dask/tls.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /var/lib/dask/tls.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /var/lib/dask/tls.pem
  DASK_DISTRIBUTED__SCHEDULER__PRELOAD: '["linfold.tls"]'
  DASK_DISTRIBUTED__WORKER__PRELOAD: '["linfold.tls"]'
  DASK_DISTRIBUTED__NANNY__PRELOAD: '["linfold.tls"]'
  DASK_DISTRIBUTED__CLIENT__PRELOAD: '["linfold.tls"]'

x-mlflow-login: &mlflow-login
  MLFLOW_TRACKING_USERNAME: linfold
  MLFLOW_TRACKING_PASSWORD: ${PREFECT_PASSWORD:?set it in docker/.env}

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
    command: [python, -m, linfold.flows.servers.mlflow_server, --host=0.0.0.0, --port=5000, --artifacts=/var/lib/mlflow]
    environment:
      <<: *mlflow-login
      PGPASSWORD: *database-password
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://linfold@postgres:5432/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,127.0.0.1:5000,localhost:5000
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["artifacts:/var/lib/mlflow"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:5000/health"]

  dask-scheduler:
    <<: *service
    command:
      - sh
      - -ec
      - |
        mkdir -p /var/lib/dask && cd /var/lib/dask && umask 077
        if [ ! -e tls.pem ]; then
          openssl req -x509 -newkey rsa:2048 -nodes -days 36500 -subj /CN=linfold -keyout - >new.pem
          mv new.pem tls.pem
        fi
        exec dask scheduler --protocol=tls --host=0.0.0.0 --port=8786 --no-dashboard --dashboard-address=127.0.0.1:8787
    volumes: ["dask:/var/lib/dask"]
    environment:
      <<: *dask-security
      # A run without workers fails, and is tried again, instead of blocking its schedule for ever.
      DASK_DISTRIBUTED__SCHEDULER__NO_WORKERS_TIMEOUT: 10 minutes
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8787/health"]

  dask-worker:
    <<: *service
    command: [dask, worker, "tls://dask-scheduler:8786", --nthreads=1, "--dashboard-address=127.0.0.1:8790"]
    environment:
      <<: [*storage, *dask-security]
    volumes:
      - dask:/var/lib/dask:ro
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
      <<: [*storage, *dask-security, *mlflow-login]
      LINFOLD_MLFLOW_UI_URL: http://127.0.0.1:5000
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: *prefect-login
      PREFECT_UI_URL: http://127.0.0.1:4200
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: "8080"
    volumes:
      - *data
      - home:/var/lib/linfold
      - dask:/var/lib/dask:ro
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
  dask:
  home:
