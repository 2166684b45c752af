# One image for every hub service and the board. From the repository's root:
#   docker build --file deploy/Dockerfile --tag bedkeeper:0.2.0 .
FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/bedkeeper
RUN /opt/bedkeeper/bin/pip install --no-cache-dir --constraint /source/requirements-dev.txt "/source[server]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/bedkeeper /opt/bedkeeper
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin bedkeeper \
    && for service in orchestrator inventory leases dispatch gateway-adapter; do \
        install -d -o bedkeeper -g bedkeeper "/run/tokens/$service"; \
    done \
    && install -d -m 700 -o bedkeeper -g bedkeeper /var/lib/bedkeeper/job-files
ENV PATH=/opt/bedkeeper/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT ["bedkeeperd"]
CMD ["--help"]
