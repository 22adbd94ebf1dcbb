# Three nodes on one machine, to try a cluster out. For production, give each node and each of three NATS servers a machine.
name: keyrelay-cluster

x-environment: &environment
  KEYRELAY_HOSTNAME: ${RELAY_HOSTNAME:?set it to the public name of the relay}
  KEYRELAY_LISTEN: 0.0.0.0:8443
  KEYRELAY_ADMIN_LISTEN: 0.0.0.0:9464
  KEYRELAY_TLS_CERT_FILE: /etc/keyrelay/chain.pem
  KEYRELAY_TLS_KEY_FILE: /etc/keyrelay/key.pem
  KEYRELAY_TRUSTED_PROXIES: 172.30.0.2
  KEYRELAY_PROXY_PROTOCOL: "true"
  KEYRELAY_CLUSTER: nats://nats:4222
  KEYRELAY_CLUSTER_SECRET_FILE: /etc/keyrelay/cluster.secret

x-node: &node
  image: keyrelay
  volumes: ["/etc/keyrelay:/etc/keyrelay:ro"]
  read_only: true
  cap_drop: [ALL]
  ulimits: { nofile: 524288 }
  stop_grace_period: 60s
  restart: unless-stopped

services:
  balancer:
    image: haproxy:lts
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["443:8443"]
    networks: { default: { ipv4_address: 172.30.0.2 } }
    restart: unless-stopped
  nats:
    image: nats:2
    command: [--jetstream, --store_dir, /data]
    volumes: ["nats:/data"]
    networks: { default: { ipv4_address: 172.30.0.3 } }
    restart: unless-stopped
  one:
    <<: *node
    environment: { <<: *environment, KEYRELAY_CLUSTER_LISTEN: "172.30.0.11:7000" }
    networks: { default: { ipv4_address: 172.30.0.11 } }
  two:
    <<: *node
    environment: { <<: *environment, KEYRELAY_CLUSTER_LISTEN: "172.30.0.12:7000" }
    networks: { default: { ipv4_address: 172.30.0.12 } }
  three:
    <<: *node
    environment: { <<: *environment, KEYRELAY_CLUSTER_LISTEN: "172.30.0.13:7000" }
    networks: { default: { ipv4_address: 172.30.0.13 } }

networks:
  default:
    ipam: { config: [{ subnet: 172.30.0.0/24 }] }

volumes:
  nats:
