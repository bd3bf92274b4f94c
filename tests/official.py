"""BFCL's own code, unpacked from its wheel. Only what it needs to run models is replaced by stand-ins."""

import sys
import zipfile
from contextlib import contextmanager
from unittest.mock import MagicMock, patch

from tooltune.envs.bfcl import download

STAND_INS = (
    "constants.model_config model_handler model_handler.base_handler model_handler.utils "
    "eval_checker.eval_runner_helper"
)


@contextmanager
def eval_runner(folder):
    zipfile.ZipFile(download.wheel()).extractall(folder)
    stand_ins = {name: MagicMock() for name in ["dotenv", *(f"bfcl_eval.{each}" for each in STAND_INS.split())]}
    stand_ins["bfcl_eval.constants.model_config"].MODEL_CONFIG_MAPPING = {
        "model": type("Model", (), {"underscore_to_dot": False})
    }
    with patch.dict(sys.modules, stand_ins), patch.object(sys, "path", [str(folder), *sys.path]):
        # tooltune may have imported the back ends from the wheel. The official code must come from the folder.
        for name in [name for name in sys.modules if name.startswith("bfcl_eval") and name not in stand_ins]:
            del sys.modules[name]
        from bfcl_eval.eval_checker import eval_runner

        yield eval_runner
