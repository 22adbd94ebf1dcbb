name: keyrelay

services:
  relay:
    image: keyrelay
    build:
      context: ..
      dockerfile: deploy/Containerfile
      args: [KEYRELAY_COMMIT]
    environment:
      KEYRELAY_HOSTNAME: ${RELAY_HOSTNAME:?set it to the public name of the relay}
      KEYRELAY_LISTEN: 0.0.0.0:443
      KEYRELAY_ADMIN_LISTEN: 0.0.0.0:9464
      KEYRELAY_TLS_CERT_FILE: /etc/keyrelay/chain.pem
      KEYRELAY_TLS_KEY_FILE: /etc/keyrelay/key.pem
      # For custom domains:
      # KEYRELAY_ACME_DIRECTORY: https://acme-v02.api.letsencrypt.org/directory
    ports:
      - "443:443"
      - "127.0.0.1:9464:9464"
    volumes:
      - state:/var/lib/keyrelay
      # The folder and not its files, so that a renewed pair is seen.
      - /etc/keyrelay:/etc/keyrelay:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    sysctls:
      net.ipv4.ip_unprivileged_port_start: 443
    ulimits:
      nofile: 524288
    stop_grace_period: 25s
    restart: unless-stopped

volumes:
  state:
