"""Says what the retention check found, in the same words wherever it is shown."""

from tooltune.store.records import RunRecord


def describe(record: RunRecord) -> str:
    """Nothing if there was no check."""
    if record.retention is None or record.retention.losses is None:
        return ""
    if not record.retention.losses:
        found = "The retention check found no clear loss."
        if (best := record.retention.passed_over) and record.best:
            found = f"Epoch {best.epoch} was the best, but did clear harm to what the starting model could do. "
            found += f"Epoch {record.best.epoch} is kept, in which the retention check found no clear loss."
        return f"{found} It is a sample, and may miss a loss of 20 points in one category."
    losses = "; ".join(
        f"{loss.category} from {loss.before} to {loss.after} of {loss.items}" for loss in record.retention.losses
    )
    if record.method == "dpo":
        mend = "lower trainer.learning_rate, or raise trainer.beta"
    elif record.replayed:
        mend = "lower trainer.learning_rate, train for fewer epochs, or raise kl.weight or the share of data.replay"
    else:
        mend = "train with data.replay=auto"
    return f"Tuning did clear harm to what the starting model could do: {losses}. To mend it, {mend}."
