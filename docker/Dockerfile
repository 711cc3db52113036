# One image for every service but PostgreSQL, so that the driver and the workers have the same versions.
FROM python:3.14-slim-bookworm

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[delta,postgres,s3,zarr]'

# New volumes take their owner from these folders.
RUN useradd --create-home --uid 1000 linfold \
    && install --directory --owner linfold /var/lib/dask /var/lib/linfold /var/lib/mlflow /var/lib/prefect
USER 1000
WORKDIR /home/linfold

ENV LINFOLD_HOME=/var/lib/linfold \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""

CMD ["linfold", "--help"]
