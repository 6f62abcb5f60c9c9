# From the project's root: docker build -f deploy/Dockerfile -t reweigh .
# For scikit-learn or ONNX experts, add: --build-arg EXTRAS="--extra sklearn --extra onnx"
FROM python:3.11-slim AS build
ARG EXTRAS=""
ENV UV_PROJECT_ENVIRONMENT=/opt/reweigh UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
RUN uv sync --frozen --no-default-groups --no-install-project $EXTRAS
COPY experts experts
COPY streams streams
RUN uv sync --frozen --no-default-groups --no-editable $EXTRAS

FROM python:3.11-slim
RUN useradd --uid 10001 --home-dir /var/lib/reweigh --create-home reweigh
COPY --from=build /opt/reweigh /opt/reweigh
# The learner compiles on the first start. Its cache sits beside the state, so that one volume keeps both.
ENV PATH=/opt/reweigh/bin:$PATH NUMBA_CACHE_DIR=/var/lib/reweigh/compiled
USER 10001
WORKDIR /var/lib/reweigh
EXPOSE 8000
CMD ["reweigh", "run", "/etc/reweigh/reweigh.toml", "--state-dir", "/var/lib/reweigh/state", "--host", "0.0.0.0", "--port", "8000", "--json-logs"]
