FROM python:3.13-slim-bookworm AS base

ENV PATH=/opt/toolcell/bin:$PATH \
    TOOLCELL_CACHE=/opt/toolcell/cache
# Otherwise the Wasm runtime would load only on processors with all of the builder's features.
ARG TOOLCELL_PORTABLE=1
ENV TOOLCELL_PORTABLE=$TOOLCELL_PORTABLE


FROM base AS build

WORKDIR /src
COPY pyproject.toml requirements-dev.txt README.md LICENSE ./
COPY python python
COPY runtimes runtimes
# As constraints, the tests' requirements fix versions and install nothing.
RUN python -m venv /opt/toolcell \
    && /opt/toolcell/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[otel,postgres]"
# A checkout made under a strict umask must not leave files that only root can read.
RUN toolcell build && chmod -R go=rX /opt/toolcell


FROM base

# tini reaps whatever the policy's stdio servers leave behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 toolcell \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/toolcell --shell /usr/sbin/nologin toolcell \
    && install --directory --owner 10001 --group 10001 --mode 0700 /var/lib/toolcell
# Stays root's: the service cannot replace the native code that it loads.
COPY --from=build /opt/toolcell /opt/toolcell

ENV TOOLCELL_HOST=0.0.0.0 \
    TOOLCELL_PORT=8080 \
    TOOLCELL_STORE=sqlite:////var/lib/toolcell/store.db
USER 10001:10001
WORKDIR /var/lib/toolcell
VOLUME /var/lib/toolcell
EXPOSE 8080

# Isolated, so that nothing is imported from the writable working folder. http.client ignores proxies.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-I", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TOOLCELL_PORT']), timeout=4); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]

ENTRYPOINT ["tini", "--", "toolcell"]
CMD ["serve"]
