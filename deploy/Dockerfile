# From the repository's root:  docker build -f deploy/Dockerfile -t keelq .
#
# It compiles RocksDB, which takes over 20 minutes on two cores. With --build-arg FROM_STAGE=prebuilt it takes
# bin/keelq and lib/ from the context's rootfs/ instead; deploy/try-compose shows how.
ARG FROM_STAGE=source
ARG BUILD_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS source
ONBUILD RUN apt-get update && apt-get install -y --no-install-recommends libclang-dev
ONBUILD COPY . /src
ONBUILD RUN cargo install --locked --no-track --path /src/cli --root /rootfs

FROM scratch AS prebuilt
ONBUILD COPY rootfs /rootfs

# Only the chosen stage's steps are run, with or without BuildKit.
FROM ${FROM_STAGE} AS built

FROM ${BASE_IMAGE}
COPY --from=built /rootfs /usr/local
RUN ldconfig && useradd --system --uid 7420 --user-group keelq && install -d -o keelq -g keelq /var/lib/keelq
USER 7420:7420
ENV KEELQ_DATA_DIR=/var/lib/keelq
VOLUME /var/lib/keelq
EXPOSE 7420 7520
ENTRYPOINT ["keelq"]
CMD ["serve", "--config", "/etc/keelq/keelq.toml"]
