import socket
from collections import defaultdict

import pytest
from opentelemetry.test._otlp_test_server import OtlpProtoTestServer

from support.imports import LINGUA, imported
from support.runs import metrics
from support.tiny import tiny_recipe
from treadle import train
from treadle.errors import InputError
from treadle.run_folder import RunFolder
from treadle.training.hooks import otel


@pytest.mark.parametrize("named_by", ["recipe", "environment"])
def test_opentelemetrys_receiver_sees_every_line(tmp_path, monkeypatch, named_by):
    monkeypatch.setattr(otel, "_SECONDS_AT_END", 60)  # For a busy machine.
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", raising=False)
    with OtlpProtoTestServer() as receiver:
        options = {"endpoint": f"http://127.0.0.1:{receiver.port}"}
        if named_by == "environment":
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", options.pop("endpoint"))
        train(tiny_recipe(tmp_path, {"logging.otel": options}), tmp_path / "loom")
        received = receiver.drain_metrics()
    seen = defaultdict(list)
    for each in received:
        for point in each.metric.gauge.data_points:
            parts = [attribute.value.string_value for attribute in point.attributes]
            seen["/".join([each.metric.name, *parts])].append(point.as_double)
    keys = {key for line in RunFolder(tmp_path / "loom").read_metrics() for key in line}
    assert keys >= {"loss", "val_loss", "share/text"}
    for key in keys - {"step"}:
        assert seen[f"treadle.{key}"] == metrics(tmp_path / "loom", key)
    assert set(seen["treadle.step"]) == set(range(1, 13))
    resource = {a.key: a.value.string_value for a in received[0].resource.attributes}
    assert (resource["service.name"], resource["treadle.run"]) == ("treadle", "loom")


@pytest.mark.parametrize("collector", ["refuses", "never answers"])
def test_a_dead_collector_neither_stalls_nor_ends_a_run(tmp_path, monkeypatch, capsys, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # A wait would outlast the test.
    monkeypatch.setattr(otel, "_SECONDS_AT_END", 0.1)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if collector == "never answers":
            dead.listen()
        options = {"endpoint": f"http://127.0.0.1:{dead.getsockname()[1]}"}
        result = train(tiny_recipe(tmp_path, {"logging.otel": options}), tmp_path / "run")
    assert (result.status, len(metrics(tmp_path / "run", "loss"))) == ("finished", 12)
    assert capsys.readouterr().err.count("OpenTelemetry") == 1


@pytest.mark.parametrize("endpoint", ["collector:4318", "http://me:secret@127.0.0.1:4318"])
def test_an_endpoint_is_a_url_without_a_password(tmp_path, endpoint):
    with pytest.raises(InputError, match=r"logging\.otel\.endpoint"):
        tiny_recipe(tmp_path, {"logging.otel.endpoint": endpoint})


@pytest.mark.parametrize("is_on", [True, False])
def test_amaias_switch_is_imported(tmp_path, is_on):
    recipe = imported(tmp_path, LINGUA, {"logging.enable_otel": is_on})
    assert (recipe.logging.otel is not None) == is_on
