"""`convert --target` for one model: its control tokens are escaped, and its own template must take each step."""

from jinja2 import TemplateError

from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.converting import RowWriter
from tooltune.errors import first_line
from tooltune.formats.own import OwnFormat
from tooltune.formats.rows import row_writer
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.tokenizers import load_format
from tooltune.messages import BadRecord
from tooltune.trace import Json, Trace


def row_writer_for(model: str, target: TargetConfig) -> RowWriter:
    _, fmt = load_format(ModelSpec(ModelConfig(model), target))
    write = fmt.rows if isinstance(fmt, OwnFormat) else row_writer(target.name)

    def checked_rows(trace: Trace) -> list[Json]:
        try:
            fmt.examples(trace)
        except TemplateError as error:
            raise BadRecord("template_refused", first_line(error)) from error
        return write(trace)

    return checked_rows
