# NOT RUN: this image has never been built. See docs/guides/deployment.md.
FROM python:3.11-slim

# For --compile on a CPU. On a GPU it also needs the CUDA toolkit, which is not in this image.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[broker,c2pa,otel,postgres,s3]'

RUN useradd --create-home --uid 1000 triptych && install -d -o triptych /data
USER triptych
WORKDIR /data
VOLUME /data
ENV TRIPTYCH_HOST=0.0.0.0 TRIPTYCH_STATE_DIR=/data/state HF_HOME=/data/models XDG_CACHE_HOME=/data/cache
ENV TRIPTYCH_ALIVE_FILE=/tmp/triptych-alive
EXPOSE 8000
# By a file, since the port can be any, and an engine with --no-http has none.
HEALTHCHECK --start-period=1m CMD test -n "$(find "$TRIPTYCH_ALIVE_FILE" -mmin -1)"
ENTRYPOINT ["triptych"]
CMD ["serve"]
