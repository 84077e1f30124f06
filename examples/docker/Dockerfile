# The build context is the top of the repository. The default target is the last, `server`.

# The command line, with no package.
FROM python:3.13-slim AS bare
COPY canary.py /app/
COPY packs /app/packs
RUN python -m compileall -q /app \
 && useradd --uid 1000 --create-home canary \
 && install -d -o canary -g canary /work /data
ENV PYTHONPATH=/app
USER 1000
WORKDIR /work
# -m uses the bytecode, and -P keeps a canary.py in /work from taking this one's place.
ENTRYPOINT ["python", "-P", "-m", "canary"]
CMD ["--help"]

# The team server, or the command line with every extra.
FROM bare AS server
USER root
RUN python -m pip install --no-cache-dir "pyyaml>=6" "jsonschema>=4.18" "httpx>=0.26" "bottle>=0.13"
USER 1000
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=30s --timeout=5s --start-period=10s \
  CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8080); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8080", "--db", "/data/canary.db"]
