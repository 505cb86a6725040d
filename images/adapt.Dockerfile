# Makes another image fit to be a sandbox: `executor image build --from IMAGE`.
ARG BASE
FROM ${BASE} AS adapted
USER 0
COPY adapt.sh /tmp/adapt.sh
RUN ["/bin/sh", "/tmp/adapt.sh"]
ENTRYPOINT []
CMD ["bash"]
HEALTHCHECK NONE

# An image cannot unset a volume or a variable that it inherits, so this stage keeps the files alone.
FROM scratch AS flattened
COPY --from=adapted / /
CMD ["bash"]
