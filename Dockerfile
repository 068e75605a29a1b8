FROM python:3.11-slim-bookworm

# PyTorch's CUDA build carries its own CUDA libraries, but Triton compiles a few kernels on first use.
# That takes a C compiler, and Python's headers, which the base image has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/dpclip

# Empty for the CUDA build. For the CPU build, the URL of PyTorch's CPU package index.
ARG TORCH_INDEX=""
COPY constraints.txt ./
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --constraint constraints.txt torch

COPY pyproject.toml README.md LICENSE ./
COPY dpclip dpclip
COPY recipes recipes
COPY eval eval
RUN pip install --no-cache-dir --constraint constraints.txt '.[dicom,onnx]' \
    && rm -rf build dpclip dpclip.egg-info \
    && dpclip --version

RUN useradd --uid 1000 --home-dir /work --no-create-home dpclip \
    && install --directory --owner dpclip --group dpclip /work
# With these set, `docker run --user` works for a user whom the image does not know.
ENV HOME=/work USER=dpclip NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000
WORKDIR /work
CMD ["dpclip", "--help"]
