"""The data report, for the terminal."""

from tooltune.trace import Json


def data_summary(report: Json) -> str:
    """A line each for what was kept, dropped, redacted and not read, and then for each warning."""
    lines = [
        f"Read {report['read']} records and kept {report['kept']}: {report['traces']} traces, {report['steps']} steps."
    ]
    if report["dropped"]:
        lines.append(f"Dropped: {_listed(report['dropped'])}.")
    if report["steps_dropped"] and report["steps_dropped"] != report["dropped"]:
        lines.append(f"Steps not trained: {_listed(report['steps_dropped'])}.")
    if redacted := report["repaired"].get("api_key_redacted"):
        lines.append(f"Redacted secrets in {redacted} records.")
    # A report of the first release has neither of these.
    lines += report.get("notes", ())
    lines += [f"Warning: {warning}" for warning in report.get("warnings", ())]
    return "\n".join(lines)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


def show_audit(report: Json) -> None:
    """Prints the summary, and a table for each part of the report."""
    from tooltune.reporting.tables import show_table  # `convert` needs only the summary, and starts faster without.

    print(data_summary(report))
    print("Formats: " + ", ".join(f"{name} ({count})" for name, count in report["formats"].items()) + "\n")
    kinds = {
        "dropped": "record dropped",
        "steps_dropped": "step not trained",
        "repaired": "record changed",
        "added": "trace added",
    }
    rows = [
        [label, reason, count, report["examples"].get(reason, "")]
        for key, label in kinds.items()
        for reason, count in report[key].items()
        if key != "steps_dropped" or count != report["dropped"].get(reason)
    ]
    if rows:
        show_table("Drops and repairs", ["what", "reason", "count", "example"], rows)
    for key, title in {"shares": "Share of steps", "tokens": "Tokens", "overlap": "Overlap with BFCL"}.items():
        if figures := report.get(key):
            cells = [f"{value:.1%}" if isinstance(value, float) else f"{value:,}" for value in figures.values()]
            show_table(title, [name.replace("_", " ") for name in figures], [cells])
