# A base for your own image. From the repository's root: docker build -f deploy/worker.Dockerfile -t elf-worker .
# On Linux, torch's wheels bring CUDA and NCCL with them. A BASE that has a recent torch keeps its own.
ARG BASE=python:3.12-slim

FROM ${BASE}
# Without libibverbs, NCCL silently uses TCP in place of InfiniBand or RoCE. A BASE may have its vendor's, or no apt.
RUN if command -v apt-get && ! ldconfig -p | grep -F libibverbs.so.1; then \
        apt-get update \
        && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
        && rm -rf /var/lib/apt/lists/*; \
    fi
# A BASE such as pytorch/pytorch has torch in the system's Python, where pip otherwise refuses to install.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
COPY . /src
RUN python -m pip install --no-cache-dir /src
# torch looks up the user's name, and libraries cache in the home folder.
RUN id 1000 || useradd --uid 1000 --create-home elf
RUN install -d -m 775 -o 1000 -g 1000 /app
WORKDIR /app
USER 1000
ENTRYPOINT ["elf", "run"]
