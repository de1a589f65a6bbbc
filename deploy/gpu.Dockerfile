# From the repository's root: docker build -f deploy/gpu.Dockerfile -t wsi-engine:gpu .
# CUDA and TensorRT come as wheels. The driver is the host's, lent by the NVIDIA Container Toolkit (--gpus all).
FROM python:3.11-slim-bookworm

RUN --mount=type=bind,target=/src pip install --no-cache-dir "/src[flows,gpu,remote,tensorrt]" \
    && mkdir --mode=1777 /cache

# Everything that is written goes under /tmp or into a mounted folder, so that any user id serves.
ENV HOME=/tmp \
    USER=wsi \
    DO_NOT_TRACK=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    OPENBLAS_NUM_THREADS=1 \
    OPENCV_FOR_THREADS_NUM=1 \
    PYTHONUNBUFFERED=1 \
    WSI_ENGINE_CACHE=/cache
USER 1000:1000
WORKDIR /tmp
CMD ["wsi-engine", "--help"]
