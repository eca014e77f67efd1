import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """The developer's own masks and settings play no part."""
    for name in ("CUDA", "ROCR", "HIP"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("FLINK_HOME", "SLOTBUS_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
