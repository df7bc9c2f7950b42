# Untested. One node on localhost:9092. From this folder: docker compose up
services:
  ringway:
    build:
      context: ../..
      dockerfile: packaging/docker/Dockerfile
    ports:
      - 127.0.0.1:9092:9092
      - 127.0.0.1:9644:9644
    volumes:
      - data:/var/lib/ringway
    read_only: true
    cap_drop: [ALL]
    security_opt:
      # Docker's own profile forbids io_uring.
      - seccomp=./seccomp.json
      - no-new-privileges:true
    ulimits:
      memlock: -1
      nofile: 1048576
    stop_grace_period: 5m
    restart: on-failure

volumes:
  data:
