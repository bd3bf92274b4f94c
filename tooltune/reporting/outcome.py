"""Says how well a finished run fits its training data and its validation split, and what would help."""

from tooltune.store.records import EvalRecord, RunRecord, Stage

# Above this share of right steps, the rest is as likely to be noise in the labels.
_GOOD = 0.9


def describe(record: RunRecord) -> list[str]:
    """A line for each thing that was measured."""
    lines = []
    fit = record.training_fit
    if fit:
        lines.append(f"Training data: {fit.right} of {fit.steps} sampled steps are right.")
    epoch = record.held_out_until or (record.best.epoch if record.best else None)
    before, after = (_own_score(record, each) for each in (0, epoch))
    if before and after:
        lines.append(f"Held out: {_counted(before)} before tuning, and {_counted(after)} after epoch {epoch}.")
        lines[-1] += " Later epochs trained on them too." if record.held_out_until else ""
    if fit and record.schedule and fit.right < _GOOD * fit.steps:
        epochs = max(2, round(2 * record.schedule.epochs))
        lines.append(
            f"It has not learnt its own data. Try trainer.num_train_epochs={epochs}, unless the labels disagree."
        )
    elif fit and after and after.score < _GOOD:
        lines.append("It has learnt its own data, so more varied data is likelier to help than more training.")
    return lines


def _own_score(record: RunRecord, epoch: int | None) -> EvalRecord | None:
    """On whole tasks if they were played, else on single steps."""
    found = {each.name: each for each in record.evals if each.stage is Stage.EPOCH}
    return found.get(f"tasks-epoch-{epoch}") or found.get(f"own-epoch-{epoch}")


def _counted(record: EvalRecord) -> str:
    (counts,) = [record.unseen] if record.unseen else record.categories.values()
    return f"{counts.strict} of {counts.total} {'tasks' if record.name.startswith('tasks') else 'steps'}"
