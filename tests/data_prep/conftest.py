import json

import pytest

from tests import tiny
from tests.data_prep import depot


@pytest.fixture
def read(tmp_path):
    """Reads rows as JSON Lines, or with `whole`, one as a document. With `listed`, the depot's tools are given."""

    def run(*rows, listed=False, whole=False):
        path = tmp_path / "in.json"
        path.write_text(json.dumps(rows[0], indent=1) if whole else "".join(json.dumps(row) + "\n" for row in rows))
        return depot.read_file(path, str(tiny.write(tmp_path / "tools.jsonl", depot.TOOLS)) if listed else None)

    return run
