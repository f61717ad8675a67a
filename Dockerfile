# `--target cpu` (the default) or `--target cuda`. The kernels choose their instruction set at run time.
ARG BASE=python:3.12-slim-trixie

FROM ${BASE} AS tools
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/splitfire
ENV PATH=/opt/splitfire/bin:$PATH PIP_NO_CACHE_DIR=1
COPY constraints.txt /

FROM tools AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source
# Without its kernels the package still builds, and an image would then be slow with no sign of why.
RUN python -m zipfile --list /wheel/*.whl > /contents && grep -q libsplitfire.so /contents

# PyTorch comes before the wheel, so that a change in the source does not download it again.
FROM tools AS cpu-packages
RUN pip install --constraint /constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=wheel /wheel /wheel
RUN pip install --constraint /constraints.txt /wheel/*.whl

# PyPI's PyTorch brings the CUDA libraries, NCCL and Triton. The driver comes from the host.
FROM tools AS cuda-packages
RUN pip install --constraint /constraints.txt torch
COPY --from=wheel /wheel /wheel
RUN pip install --constraint /constraints.txt /wheel/*.whl

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner and the mode of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home splitfire \
    && install -d -o splitfire -g splitfire -m 700 /cache /secrets /kv
ENV PATH=/opt/splitfire/bin:$PATH \
    HF_HOME=/cache/huggingface \
    SPLITFIRE_CACHE_DIR=/cache/splitfire \
    SPLITFIRE_HOST=0.0.0.0
EXPOSE 8000 50051
# As PID 1, Python would ignore SIGTERM until it had set its handlers, such as all through a download.
ENTRYPOINT ["tini", "--", "splitfire"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles a launcher for each kernel at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# A container that was given no GPU should say so, rather than serve slowly.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility SPLITFIRE_DEVICE=cuda TRITON_CACHE_DIR=/cache/triton
COPY --from=cuda-packages /opt/splitfire /opt/splitfire
USER 10001:10001

FROM runtime AS cpu
COPY --from=cpu-packages /opt/splitfire /opt/splitfire
USER 10001:10001
