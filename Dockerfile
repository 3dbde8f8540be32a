# Two targets: `cpu`, the default, and `cuda`. docs/deployment.md has the commands.

FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda-build
# The toolkit is the one that the pinned torch was built with, since the two kernel packages may have to be compiled.
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
ENV PATH=/opt/blockport/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
RUN python3 -m venv /opt/blockport
RUN pip install --constraint constraints.txt torch triton ninja packaging setuptools wheel
# Without isolation they are built against this torch, and not against the newest.
ARG MAX_JOBS=4
RUN pip install --constraint constraints.txt --no-build-isolation causal-conv1d mamba-ssm
COPY . ./
RUN pip install --constraint constraints.txt '.[torch,gpu]' && pip check

FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS cuda
# Triton compiles a small launcher for each kernel when it first runs.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates gcc python3-dev \
    && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home blockport && install --directory --owner blockport /data
COPY --from=cuda-build /opt/blockport /opt/blockport
ENV PATH=/opt/blockport/bin:$PATH BLOCKPORT_DATA_DIR=/data BLOCKPORT_HOST=0.0.0.0 BLOCKPORT_WORKER_PORT=8000
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["blockport", "ready"]
ENTRYPOINT ["blockport"]
CMD ["serve"]

FROM python:3.11-slim-bookworm AS cpu-build
ENV PATH=/opt/blockport/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
RUN python3 -m venv /opt/blockport
# The index of PyTorch's CPU builds. Without it, pip's torch brings gigabytes of CUDA libraries that go unused.
ARG TORCH_INDEX
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY . ./
RUN pip install --constraint constraints.txt '.[torch]' && pip check

FROM python:3.11-slim-bookworm AS cpu
RUN useradd --uid 10001 --create-home blockport && install --directory --owner blockport /data
COPY --from=cpu-build /opt/blockport /opt/blockport
ENV PATH=/opt/blockport/bin:$PATH BLOCKPORT_DATA_DIR=/data BLOCKPORT_HOST=0.0.0.0 BLOCKPORT_WORKER_PORT=8000
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["blockport", "ready"]
ENTRYPOINT ["blockport"]
CMD ["serve"]
