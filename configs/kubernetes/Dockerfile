# NOT RUN: this image has never been built.
# From the repository's root: docker build -f configs/kubernetes/Dockerfile -t hsdump .
ARG VLLM_VERSION=v0.36.0
FROM vllm/vllm-openai:${VLLM_VERSION}

COPY pyproject.toml README.md /src/
COPY collector /src/collector
COPY server_plugin /src/server_plugin
# The image's own vLLM and torch satisfy the requirements, and stay.
RUN python3 -m pip install --no-cache-dir /src && rm -r /src

ENTRYPOINT ["hsdump"]
