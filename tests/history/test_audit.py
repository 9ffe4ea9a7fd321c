from calibd.messages.inbound import Command, Lab
from calibd.messages.kinds import Action
from calibd.store.rows import AuditRow, WriteBatch
from calibd.store.store import PAGE_ROWS


def test_audit_log_records_actor_and_reason_and_survives_retention(
    create_history, line, run_csv_command
):
    history = create_history(line.model)
    history.send_spectra(line.scans[:20])
    history.send_lab("s1", moisture=100.0)
    history.send_input(Lab(sample="s1", values={"moisture": 10.0}, actor="lab 2", reason="a slip"))
    history.send_input(Command(action=Action.APPROVE, actor="@shift B", reason="=1+1"))
    history.send_input(
        Command(action=Action.SERVICE_ON, actor="shift B", reason="new lamp,\nsame type")
    )
    history.truncate_journal()

    loaded, corrected, refused, service = run_csv_command("audit", history.config)
    assert (loaded["action"], loaded["model"]) == ("model_loaded", line.model.id)
    assert loaded["who"] == "calibd" and "configuration" in loaded["why"]
    assert (corrected["who"], corrected["why"]) == ("lab 2", "a slip")
    assert "moisture from 100 to 10" in corrected["message"]
    assert (refused["who"], refused["why"]) == ("'@shift B", "'=1+1")
    assert refused["message"].startswith("refused")
    assert (service["action"], service["why"]) == ("service_on", "new lamp,\nsame type")


def test_lab_correction_unknown_to_the_monitor_is_audited_once(
    create_history, line, run_csv_command
):
    history = create_history(line.model)
    history.send_spectra(line.scans[:400])
    for result in history.published:
        history.send_lab(result["sample"], moisture=result["moisture"], fat=3.0)
    history.send_lab("s1", moisture=9.5)
    history.send_lab("s400", fat=4.0)
    history.send_lab("s400", fat=4.0)
    history.send_lab("s400", moisture=9.5)

    corrections = [
        row for row in run_csv_command("audit", history.config) if row["action"] == "lab_corrected"
    ]
    assert [row["message"].partition(" from ")[0] for row in corrections] == [
        "sample s1: moisture",
        "sample s400: fat",
        "sample s400: moisture",
    ]
    assert "calibd" not in {row["who"] for row in corrections}


def test_audit_log_is_paginated_and_filtered_by_instrument(
    create_history, line, run_csv_command, cli
):
    history, count = create_history(line.model), 3 * PAGE_ROWS
    added = [
        AuditRow(n, f"line{n % 2}", "refit", "shift B", str(n), "", "", "", "")
        for n in range(count)
    ]
    history.store.commit([WriteBatch(audit=added)])
    assert [int(row["why"]) for row in run_csv_command("audit", history.config)[1:]] == list(
        range(count)
    )
    line1_rows = run_csv_command("audit", history.config, "--instrument", "line1")[1:]
    assert [int(row["why"]) for row in line1_rows] == list(range(1, count, 2))
    assert "only line1" in cli("audit", history.config, "--instrument", "line9").err
