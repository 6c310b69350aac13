"""Sending the metrics to an OpenTelemetry collector, which training never waits for."""

import logging
import os
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from treadle.console import warn
from treadle.recipe.housekeeping import Otel
from treadle.training.hooks.base import RunInfo
from treadle.version import __version__

_PATH = "/v1/metrics"
_MOST_WAITING = 1000
_SECONDS_AT_END = 2.0

# The exporter logs every retry, and one warning is enough.
logging.getLogger("opentelemetry.exporter").addHandler(logging.NullHandler())


class OtelSink:
    """Every line becomes gauges. The SDK's periodic reader would send only the latest values."""

    def __init__(self, run: RunInfo, options: Otel) -> None:
        base = options.endpoint
        self._exporter = OTLPMetricExporter(base and base.rstrip("/").removesuffix(_PATH) + _PATH)
        folder = run.folder.path.resolve()
        self._resource = Resource.create(
            {
                "service.name": os.environ.get("OTEL_SERVICE_NAME") or "treadle",
                "service.instance.id": str(folder),
                "treadle.run": options.name or folder.name,
            }
        )
        self._waiting: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_MOST_WAITING)
        self._wake = threading.Event()
        self._is_closed = self._warned = False
        self._thread = threading.Thread(target=self._send, name="otel", daemon=True)
        self._thread.start()

    def write(self, record: dict[str, Any]) -> None:
        self._waiting.append((time.time_ns(), dict(record)))
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join(_SECONDS_AT_END)
        if self._thread.is_alive():
            self._warn()
        self._exporter.shutdown()

    def _send(self) -> None:
        while self._waiting or not self._is_closed:
            if not self._waiting:
                self._wake.wait()
                self._wake.clear()
            elif not self._export([self._waiting.popleft() for _ in range(len(self._waiting))]):
                self._warn()

    def _export(self, lines: list[tuple[int, dict[str, Any]]]) -> bool:
        points = defaultdict(list)
        for when, record in lines:
            for key, value in record.items():
                if isinstance(value, int | float):
                    name, _, part = key.partition("/")
                    attributes = {"part": part} if part else {}
                    points[name].append(export.NumberDataPoint(attributes, 0, when, float(value)))
        gauges = [export.Metric(f"treadle.{n}", "", "", export.Gauge(p)) for n, p in points.items()]
        scope = export.ScopeMetrics(InstrumentationScope("treadle", __version__), gauges, "")
        data = export.MetricsData([export.ResourceMetrics(self._resource, [scope], "")])
        with suppress(Exception):  # Older exporters raise what the connection does.
            return self._exporter.export(data) is export.MetricExportResult.SUCCESS
        return False

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            warn(
                "The OpenTelemetry collector did not take some metrics, which metrics.jsonl still "
                "has. Check logging.otel.endpoint: OTLP over HTTP is usually on port 4318."
            )
