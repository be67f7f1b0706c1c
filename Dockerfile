# expkit for a host with an NVIDIA driver. CUDA and cuDNN come from the `gpu` extra. See docs/gpus.md.
FROM python:3.11-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git graphviz \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/expkit
RUN pip install --no-cache-dir --constraint /opt/expkit/constraints.txt '/opt/expkit[gpu]'

# Any user id can write here, and Keras and TFDS keep files in the home directory.
ENV HOME=/tmp
WORKDIR /work
ENTRYPOINT ["expkit"]
