# NOT RUN: this image has never been built. See docs/deployment.md.
FROM python:3.11-slim

# For --compile on a CPU. On a GPU it also needs the CUDA toolkit, which is not in this image.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[broker,otel,postgres]'

RUN useradd --create-home triptych && install -d -o triptych /data
USER triptych
WORKDIR /data
VOLUME /data
ENV TRIPTYCH_HOST=0.0.0.0 TRIPTYCH_STATE_DIR=/data/state HF_HOME=/data/models XDG_CACHE_HOME=/data/cache
EXPOSE 8000
HEALTHCHECK --start-period=1m CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/live').raise_for_status()"]
ENTRYPOINT ["triptych"]
CMD ["serve"]
