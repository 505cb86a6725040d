# The default image, on a base from a registry. bootstrap.sh makes the same image without one.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
USER root
COPY packages.txt /tmp/packages.txt
RUN if ! xargs dpkg --status </tmp/packages.txt >/dev/null 2>&1; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends </tmp/packages.txt; \
    fi \
    && rm -rf /var/lib/apt/lists/* /tmp/packages.txt
