# From the repository's root: docker build -f infra/Dockerfile -t panurge .
# PyTorch's wheels bring CUDA. For a V100 or an NVIDIA driver before 580, add --build-arg TORCH=cu126;
# with no GPU, --build-arg TORCH=cpu.
FROM python:3.14-slim-trixie

# g++ builds KenLM's Python module. KubeRay's probes use wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/panurge
ENV PATH=/opt/panurge/.venv/bin:$PATH PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1
COPY pyproject.toml constraints.txt README.md ./
ARG TORCH=cu132
RUN [ "$TORCH" != cu126 ] || sed -i 's/^torch==.*/torch==2.14.1/' constraints.txt
# hadolint ignore=DL3013
RUN python -m venv .venv && pip install uv \
    && uv pip install --python .venv --torch-backend "$TORCH" "$(grep '^torch==' constraints.txt)"
COPY platform platform
COPY models models
COPY infra/start-node infra/
# KubeRay starts Ray in a login shell, which would otherwise reset the PATH.
RUN pip install --constraint constraints.txt ".[lm]" && panurge lm setup --decoder-only \
    && useradd --create-home --uid 1000 panurge \
    && install -d -o panurge /home/panurge/.cache \
    && echo "export PATH=$PATH" >/etc/profile.d/panurge.sh

USER 1000
WORKDIR /home/panurge
CMD ["/opt/panurge/infra/start-node", "head", "eth0"]
