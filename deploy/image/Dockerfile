# build.sh stages the files, under a folder for each architecture.
FROM scratch
ARG TARGETARCH
COPY ${TARGETARCH}/ /

# No label here may begin with "sandmesh.", or `sandmesh docker` would take it for a container's.
LABEL org.opencontainers.image.title="sandmesh" \
      org.opencontainers.image.source="https://github.com/sandmesh/sandmesh" \
      org.opencontainers.image.licenses="Apache-2.0"

# A container ends with the process that it was started with, be that its first or not.
ENV PATH=/usr/bin SANDMESH_DIR=/var/lib/sandmesh SANDMESH_NO_HANDOVER=1
ENTRYPOINT ["/usr/bin/sandmesh"]
CMD ["run"]
