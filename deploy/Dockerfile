# From the repository's root:
#   docker build -f deploy/Dockerfile --target server -t preflight-server .
#   docker build -f deploy/Dockerfile --target agent --build-arg AGENT_BASE=IMAGE -t preflight-agent .
ARG PYTHON=python:3.11-slim-bookworm
# Use the image that your jobs use. It needs nsenter, Python 3.10 or later and pip 22.3 or later.
# Its PyTorch runs the benchmarks, and its amdsmi and libibverbs serve the checks.
ARG AGENT_BASE=${PYTHON}

FROM ${AGENT_BASE} AS agent
USER 0:0
COPY . /src
# Preflight gets its own environment, off the PATH, so python3 and its packages stay as they are.
RUN nsenter --version \
    && python3 -m venv --without-pip /opt/preflight \
    && env -u PIP_CONSTRAINT python3 -m pip --python /opt/preflight/bin/python \
        install --no-cache-dir --constraint /src/constraints.txt /src \
    && ln --symbolic --force /opt/preflight/bin/preflight /usr/local/bin/ \
    && mkdir --parents /etc/preflight \
    && echo 'bench_python = "python3"' >/etc/preflight/preflight.toml
# NVIDIA's runtime then adds NVML and CUDA's driver, though the agent's pod requests no GPU.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# By its path, since the image may have a Preflight of its own, for `preflight verify`.
ENTRYPOINT ["/opt/preflight/bin/preflight"]
CMD ["agent"]

FROM ${PYTHON} AS build
COPY . /src
RUN python -m venv /opt/preflight \
    && /opt/preflight/bin/pip install --no-cache-dir --constraint /src/constraints.txt \
        '/src[kubernetes,postgres]' \
    && install --mode 755 /src/deploy/containers/preflight-first-run /opt/preflight/bin/

FROM ${PYTHON} AS server
# A new volume takes the owner and mode of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin preflight \
    && install --directory --owner preflight --group preflight \
        /var/lib/preflight /site /tokens/agent /tokens/prometheus /tokens/server
COPY --from=build /opt/preflight /opt/preflight
ENV PATH=/opt/preflight/bin:$PATH
ENV PREFLIGHT_STATE_DIR=/var/lib/preflight
USER 10001:10001
EXPOSE 8420
ENTRYPOINT ["preflight"]
# This needs PREFLIGHT_TLS_CERT and PREFLIGHT_TLS_KEY, or PREFLIGHT_INSECURE_HTTP=true.
CMD ["server", "--host", "0.0.0.0"]
