name: canary

services:
  server:
    build:
      context: ../..
      dockerfile: examples/docker/Dockerfile
      target: server
    ports:
      - "8080:8080"
    environment:
      CANARY_TOKEN: ${CANARY_TOKEN:-} # if empty, one is generated, kept in the volume and logged
    volumes:
      - data:/data
    restart: unless-stopped

volumes:
  data:
