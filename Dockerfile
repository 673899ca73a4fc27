# Not Alpine: the agent loads the node's libnvidia-ml.so, which needs glibc. The storage driver runs
# the node's own programs, through util-linux's nsenter.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
COPY . .
# No pip in the result. Bytecode is compiled here, as a read-only root could not keep it.
RUN python -m venv --without-pip /opt/gpuplane \
 && python -m pip --python /opt/gpuplane/bin/python install --no-cache-dir --compile --constraint constraints.txt .

FROM ${BASE}
COPY --from=build /opt/gpuplane /opt/gpuplane
ENV PATH=/opt/gpuplane/bin:$PATH
# A number, so that the kubelet can verify runAsNonRoot. The chart runs only the agent and the storage driver as root.
USER 65532:65532
ENTRYPOINT ["gpuplane"]
CMD ["--help"]
