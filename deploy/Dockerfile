# Targets: cpu (the default), cuda and ray. Build from the repository's root; docs/deploy.md has the details.
# BASE is any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS base
ENV PATH=/opt/tensorsift/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS cpu-packages
COPY deploy/requirements/cpu.txt /requirements/
RUN python3 -m venv /opt/tensorsift && pip install --require-hashes -r /requirements/cpu.txt

FROM cpu-packages AS cuda-packages
COPY deploy/requirements/cuda.txt /requirements/
RUN pip install --require-hashes -r /requirements/cuda.txt

FROM cpu-packages AS ray-packages
COPY deploy/requirements/ray.txt /requirements/
RUN pip install --require-hashes -r /requirements/ray.txt && mkdir /empty

# The kernel stages see no other source, and their cache mount keeps a backend that an edit has not touched.
FROM cpu-packages AS cpu-kernels
ARG VECTOR_LEVELS=host
COPY kernels deploy/image/bake.py /src/
RUN --mount=type=cache,id=tensorsift-kernels,target=/cache \
    PYTHONPATH=/src TENSORSIFT_CACHE_DIR=/cache python /src/bake.py /opt/kernels "${VECTOR_LEVELS}"

FROM cuda-packages AS cuda-kernels
COPY kernels deploy/image/bake.py /src/
RUN --mount=type=cache,id=tensorsift-kernels,target=/cache \
    PYTHONPATH=/src TENSORSIFT_CACHE_DIR=/cache python /src/bake.py /opt/kernels cuda

FROM cpu-packages AS product
COPY deploy/requirements/build.txt /requirements/
RUN pip install --require-hashes -r /requirements/build.txt
WORKDIR /src
COPY pyproject.toml README.md ./
COPY client client
COPY kernels kernels
COPY server server
# pip check fails the build if pyproject.toml asks for something that the lock files lack.
RUN pip install --no-deps --no-build-isolation --root /product . \
    && pip install --no-deps --no-build-isolation . && pip check

FROM base AS runtime
# A volume that is mounted on /run/tensorsift, for the local socket, takes that folder's owner.
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/tensorsift --skel /dev/null tensorsift \
    && install -d -o 10001 -g 10001 /run/tensorsift
COPY deploy/image/entrypoint.sh /opt/
COPY --from=cpu-kernels /opt/kernels /opt/kernels
ENV TENSORSIFT_LISTEN=0.0.0.0:50051 \
    TENSORSIFT_DATA_DIR=/var/lib/tensorsift/data \
    TENSORSIFT_CACHE_DIR=/var/lib/tensorsift/kernels
USER 10001:10001
VOLUME /var/lib/tensorsift
EXPOSE 50051 8080
# The start period covers a host that has to compile every kernel.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m \
    CMD ["sh", "-c", "exec tensorsift health --server localhost:${TENSORSIFT_LISTEN##*:}"]
ENTRYPOINT ["sh", "/opt/entrypoint.sh"]
CMD ["serve"]

# The compiler is in the Python packages, and NVIDIA's container toolkit mounts the driver.
FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-packages /opt/tensorsift /opt/tensorsift
COPY --from=cuda-kernels /opt/kernels /opt/kernels
COPY --from=product /product/opt /opt

# The shared folders are made here so that the volumes mounted on them belong to the user.
FROM runtime AS ray
# The variable holds the token's path, not the token.
# hadolint ignore=DL3064
ENV RAY_AUTH_TOKEN_PATH=/var/lib/ray/token
COPY --from=ray-packages --chown=10001:10001 /empty /var/lib/ray
COPY --from=ray-packages --chown=10001:10001 /empty /var/lib/tensorsift/data
COPY deploy/image/ray.sh /opt/
COPY --from=ray-packages /opt/tensorsift /opt/tensorsift
COPY --from=product /product/opt /opt
ENTRYPOINT ["sh", "/opt/ray.sh"]
CMD ["gateway"]

FROM runtime AS cpu
COPY --from=cpu-packages /opt/tensorsift /opt/tensorsift
COPY --from=product /product/opt /opt
