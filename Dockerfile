# docker build -t redraft .
# docker run -p 8000:8000 -e REDRAFT_API_KEY -v redraft-cache:/home/redraft/.cache redraft
FROM python:3.11-slim

# Triton builds its launchers with a C compiler, and Numba's threads use OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/redraft
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir -c constraints.txt ".[serve]"

RUN useradd --create-home redraft && install -d -o redraft /home/redraft/.cache
USER redraft
WORKDIR /home/redraft
# Models and compiled kernels go under one folder, so that one volume keeps them all.
ENV NUMBA_CACHE_DIR=/home/redraft/.cache/numba TRITON_CACHE_DIR=/home/redraft/.cache/triton

EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["redraft", "serve", "--host", "0.0.0.0"]
