# From the checkout's root: docker build -f deploy/Dockerfile -t calibd .
FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY src src
RUN python -m venv /opt/calibd \
    && /opt/calibd/bin/pip install --no-cache-dir -c requirements.lock ".[all]"

FROM python:3.14-slim
COPY --from=build /opt/calibd /opt/calibd
RUN useradd --uid 10001 --no-create-home calibd \
    && install -d -o calibd -m 700 /var/lib/calibd
ENV PATH=/opt/calibd/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
VOLUME /var/lib/calibd
EXPOSE 9464
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
ENTRYPOINT ["calibd"]
CMD ["run", "/etc/calibd/calibd.toml"]
