# From the repository's root:
#   docker build -f packaging/Dockerfile -t pqwgd .
# docs/operation.md says how to run it.

FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p pqwgd && strip target/release/pqwgd

FROM debian:bookworm-slim
# The daemon needs none of these. They are for hooks and the health check.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl iproute2 iptables nftables procps \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/pqwgd /usr/local/bin/pqwgd
VOLUME /var/lib/pqwgd
EXPOSE 51820/udp
# Without a Metrics address, ask the control socket.
HEALTHCHECK CMD curl -fsS -m 5 http://127.0.0.1:9586/health || pqwgd show --json | grep -q version
ENTRYPOINT ["pqwgd"]
CMD ["--config", "/etc/wireguard/wg0.conf"]
