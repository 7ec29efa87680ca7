FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/llmproxy
WORKDIR /src
COPY pyproject.toml hatch_build.py constraints.txt README.md ./
COPY llmproxy llmproxy
# These are variables and not flags, so that they also pin the build back end, in old and new pip alike.
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_BUILD_CONSTRAINT=/src/constraints.txt
RUN LLMPROXY_COMPILE=1 /opt/llmproxy/bin/pip install --no-cache-dir ".[all]"

FROM python:3.13-slim
COPY --from=build /opt/llmproxy /opt/llmproxy
# pip has compiled the modules and the proxy writes only to its data folder, so the root can be read-only.
ENV PATH=/opt/llmproxy/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1 XDG_STATE_HOME=/var/lib
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/llmproxy
VOLUME /var/lib/llmproxy
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["llmproxy"]
CMD ["serve", "--host", "0.0.0.0"]
