# The image of `executor serve`. From the top of the checkout:
#
#   docker build -f deploy/kubernetes/Dockerfile -t executor-server .
ARG BASE=python:3.13-slim
FROM ${BASE}
# Git reads a workspace's settings, and turns a quarantined change into a branch.
RUN command -v git || { apt-get update && apt-get install --yes --no-install-recommends git && rm -r /var/lib/apt/lists; }
COPY LICENSE README.md pyproject.toml /src/
COPY executor /src/executor
COPY images /src/images
COPY policies /src/policies
RUN python3 -m pip install --no-cache-dir '/src[kubernetes,serve]' \
    && rm -r /src \
    && echo 'executor:x:10001:10001::/home/executor:/bin/sh' >>/etc/passwd \
    && echo 'executor:x:10001:' >>/etc/group
USER 10001:10001
WORKDIR /tmp
ENTRYPOINT ["executor"]
