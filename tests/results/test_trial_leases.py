import os
import time

import pytest

from panurge.results.leases import Driver, LeaseLostError, acquire_lease, get_driver_key
from panurge.storage import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "runs"))


def test_lease_is_held_exactly_while_its_driver_is_alive(store):
    driver = Driver(store, "job")
    driver.write_heartbeat()
    with acquire_lease(store, "t1", driver.id) as first_lease:
        with acquire_lease(store, "t1", "second") as second_lease:
            assert second_lease is None
        first_lease.check(store)

        driver.write_heartbeat(lapses_after_seconds=0)
        with acquire_lease(store, "t1", "second") as second_lease:
            second_lease.check(store)
            with pytest.raises(LeaseLostError):
                first_lease.check(store)


@pytest.mark.parametrize("skew_seconds", [-3600, 3600])
def test_lease_expires_by_the_file_servers_clock(store, monkeypatch, skew_seconds):
    driver = Driver(store, "job")
    driver.write_heartbeat()
    get_server_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_server_time() + skew_seconds)
    with acquire_lease(store, "t1", driver.id):
        with acquire_lease(store, "t1", "second") as lease:
            assert lease is None

        expired_time = get_server_time() - 31
        os.utime(store.root / get_driver_key(driver.id), (expired_time, expired_time))
        with acquire_lease(store, "t1", "second") as lease:
            assert lease is not None
