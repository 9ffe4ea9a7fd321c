"""The backup and restore procedure of docs/operations.md."""

import contextlib
import shutil
import sqlite3


async def test_a_backup_of_the_running_daemon_restores(daemon, mqtt_client, line, tmp_path, cli):
    daemon.start()
    for spectrum in line.scans[:5]:
        await mqtt_client.publish_scan(spectrum)
    await mqtt_client.wait_for_results(5)
    await cli.in_thread("service", daemon.config, "on", "--why", "before the backup")

    backup = tmp_path / "backup"
    backup.mkdir()
    with contextlib.closing(sqlite3.connect(daemon.state_dir / "calibd.db")) as database:
        database.execute(f"VACUUM INTO '{backup}/calibd.db'")
    shutil.copytree(daemon.state_dir / "models", backup / "models")
    await cli.in_thread("service", daemon.config, "off", "--why", "after the backup")
    daemon.stop()
    shutil.rmtree(daemon.state_dir)
    shutil.copytree(backup, daemon.state_dir)

    daemon.start()
    await mqtt_client.publish_scan(line.scans[5], id="restored")
    results = mqtt_client.received["line1", "result"]
    (result,) = await mqtt_client.wait_until(
        lambda: [item for item in results if item["id"] == "restored"]
    )
    assert (result["seq"], result["status"], result["model"]) == (6, "check", line.model.id)
    audit = (await cli.in_thread("audit", daemon.config)).out
    assert "before the backup" in audit and "after the backup" not in audit
