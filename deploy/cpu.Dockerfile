# From the repository's root: docker build -f deploy/cpu.Dockerfile -t wsi-engine:cpu .
FROM python:3.11-slim-bookworm

RUN --mount=type=bind,target=/src pip install --no-cache-dir "/src[flows,remote]"

# Everything that is written goes under /tmp or into a mounted folder, so that any user id serves.
ENV HOME=/tmp \
    USER=wsi \
    DO_NOT_TRACK=1 \
    OPENBLAS_NUM_THREADS=1 \
    OPENCV_FOR_THREADS_NUM=1 \
    PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /tmp
CMD ["wsi-engine", "--help"]
