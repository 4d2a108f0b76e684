# From the repository's root: docker build -f deploy/Dockerfile -t preflight .
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS build
COPY . /src
RUN python -m venv /opt/preflight \
    && /opt/preflight/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[postgres]' \
    && install --mode 755 /src/deploy/containers/preflight-first-run /opt/preflight/bin/

FROM ${PYTHON}
# A new volume takes the owner and mode of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin preflight \
    && install --directory --owner preflight --group preflight \
        /var/lib/preflight /tokens/agent /tokens/prometheus
COPY --from=build /opt/preflight /opt/preflight
ENV PATH=/opt/preflight/bin:$PATH
ENV PREFLIGHT_STATE_DIR=/var/lib/preflight
USER 10001:10001
EXPOSE 8420
ENTRYPOINT ["preflight"]
# This needs PREFLIGHT_TLS_CERT and PREFLIGHT_TLS_KEY, or PREFLIGHT_INSECURE_HTTP=true.
CMD ["server", "--host", "0.0.0.0"]
