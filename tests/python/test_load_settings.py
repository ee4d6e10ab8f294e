"""A load reports the settings that it does not restore."""

import gradshard as gs
import pytest


@pytest.fixture
def load_and_read_log(tmp_path, capfd):
    with gs.Cluster.local() as cluster:
        cluster.table("items", rows=2, dim=1, optimizer=gs.Adam())
        cluster.save(tmp_path)

    def load(weights_only=False, **options):
        with gs.Cluster.local() as cluster:
            cluster.table("items", rows=3, dim=1, **options)
            cluster.load(tmp_path, weights_only=weights_only)
        return capfd.readouterr().err

    return load


def test_load_warns_of_each_different_setting(load_and_read_log):
    log = load_and_read_log(optimizer=gs.Adam(beta2=0.5), clip_norm=2)
    assert "table 'items'" in log
    assert "optimizer.beta2 is 0.5 (saved: 0.999)" in log
    assert "clip_norm is 2.0 (saved: not set)" in log


def test_load_does_not_warn_of_settings_without_effect(load_and_read_log):
    assert load_and_read_log(optimizer=gs.Adam(lr=1), init=gs.Zeros(), seed=1) == ""
    assert load_and_read_log(optimizer=gs.Adam(beta2=0.5), weights_only=True) == ""
