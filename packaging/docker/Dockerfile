# Untested. From the project's root: docker build -f packaging/docker/Dockerfile -t ringway .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin ringway && strip target/release/ringway

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 9092 --user-group ringway && install -d -o ringway -g ringway /var/lib/ringway
COPY --from=build /source/target/release/ringway /usr/bin/ringway
USER ringway
WORKDIR /var/lib/ringway
VOLUME /var/lib/ringway
ENV KAFKA_LOG_DIRS=/var/lib/ringway/data \
    KAFKA_LISTENERS=PLAINTEXT://:9092 \
    KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://localhost:9092 \
    KAFKA_RINGWAY_HTTP_LISTENER=0.0.0.0:9644
EXPOSE 9092 9644
ENTRYPOINT ["ringway"]
CMD ["start"]
