# From the repository's root:
#
#     docker build -f deploy/Dockerfile -t baton .
#     docker run --gpus all -p 8000:8000 -p 9000:9000 -e BATON_API_KEY baton \
#         baton serve MODEL --host 0.0.0.0
#
# FlashInfer compiles its kernels at the first start, so this is the image that has nvcc.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# KubeRay's probes use wget. UCX loads the RDMA libraries if there is such a device.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates ibverbs-providers librdmacm1t64 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 RAY_USAGE_STATS_ENABLED=0
COPY requirements /opt/baton/requirements
RUN python3 -m venv /opt/venv \
    && pip install -r /opt/baton/requirements/base.txt \
    && pip install --no-deps -r /opt/baton/requirements/cuda.txt
COPY . /opt/baton
RUN pip install --no-deps /opt/baton

USER ubuntu
WORKDIR /home/ubuntu
# Without this file, Ray asks the cloud metadata addresses where it is.
RUN echo 'provider: {type: local}' > ray_bootstrap_config.yaml
EXPOSE 8000 9000
CMD ["baton", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
