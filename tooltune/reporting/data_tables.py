"""The data report, for the terminal."""

from tooltune.reporting.tables import show_table
from tooltune.trace import Json


def data_summary(report: Json) -> str:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in counts.items())

    text = (
        f"Read {report['read']} records and kept {report['kept']}: {report['traces']} traces, {report['steps']} steps."
    )
    text += f" Dropped: {listed(report['dropped'])}." if report["dropped"] else ""
    differs = report["steps_dropped"] and report["steps_dropped"] != report["dropped"]
    return text + (f" Steps not trained: {listed(report['steps_dropped'])}." if differs else "")


def show_audit(report: Json) -> None:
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
