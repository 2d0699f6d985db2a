# From the root of this repository:
#   docker build -f examples/docker/Dockerfile --build-arg BASE=your-training-image -t finetune .
#   docker run --gpus all --shm-size 8g finetune torchrun --nproc-per-node 8 train.py
ARG BASE=pytorch/pytorch
FROM $BASE

# An environment of its own leaves the job's packages as they are.
COPY . /opt/preflight/source
RUN python -m venv /opt/preflight/venv \
    && /opt/preflight/venv/bin/pip install --no-cache-dir /opt/preflight/source \
    && ln -s /opt/preflight/venv/bin/preflight /usr/local/bin/preflight

ENTRYPOINT ["/opt/preflight/source/examples/docker/entrypoint.sh"]
CMD ["bash"]
