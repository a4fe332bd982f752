# Three nodes on one host, with TLS and a token. From this directory:
#
#   keelq init keelq1 keelq2 keelq3 && sudo chown -R 7420:7420 keelq-config/keelq?
#   docker compose up -d
#   keelq cluster status --config keelq-config/admin/keelq.toml --url https://localhost:7420
#
# A client in the same network uses https://keelq1:7420 and so on, and one on the host the published ports.
x-node: &node
  image: ${KEELQ_IMAGE:-keelq}
  # A member that has been removed exits, and would be started again: stop its service too.
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  stop_grace_period: 30s
  ulimits: {nofile: {soft: 20000, hard: 20000}}

services:
  keelq1:
    <<: *node
    ports: ["127.0.0.1:${KEELQ_PORT1:-7420}:7420"]
    volumes: ["data1:/var/lib/keelq", "./keelq-config/keelq1:/etc/keelq:ro"]
  keelq2:
    <<: *node
    ports: ["127.0.0.1:${KEELQ_PORT2:-7421}:7420"]
    volumes: ["data2:/var/lib/keelq", "./keelq-config/keelq2:/etc/keelq:ro"]
  keelq3:
    <<: *node
    ports: ["127.0.0.1:${KEELQ_PORT3:-7422}:7420"]
    volumes: ["data3:/var/lib/keelq", "./keelq-config/keelq3:/etc/keelq:ro"]

volumes:
  data1:
  data2:
  data3:
