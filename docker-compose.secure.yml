# Adds tokens and TLS to the server. docs/deploy.md shows how to make the four files.
#   TENSORSIFT_SECRETS=/path/to/folder docker compose -f docker-compose.yml -f docker-compose.secure.yml up
services:
  server:
    command:
      - serve
      - --token-file=/run/secrets/tensorsift/tokens
      - --tls-cert=/run/secrets/tensorsift/cert.pem
      - --tls-key=/run/secrets/tensorsift/key.pem
    environment:
      TENSORSIFT_TLS_CA: /run/secrets/tensorsift/ca.pem # For the health check, which calls localhost.
    volumes: # Mount the folder rather than its files, so that the server sees a file that is replaced.
      - ${TENSORSIFT_SECRETS:?name a folder with tokens, cert.pem, key.pem and ca.pem}:/run/secrets/tensorsift:ro
