"""outputs.safetensors: what Fair-CCD takes from the model for each row, to replay without it."""

import numpy as np
from safetensors.numpy import save

from minimal_ccd.metrics import FAVORABLE, UNKNOWN
from minimal_ccd.tabular.evaluation.plan import Plan
from minimal_ccd.tabular.evaluation.run import Evaluation
from minimal_ccd.tabular.methods import PAPER
from minimal_ccd.tabular.task.strata import sides_and_outcomes

FORMAT = 1
FILE = "outputs.safetensors"


def row_outputs(plan: Plan, evaluation: Evaluation) -> dict[str, bytes]:
    """The file by its name. There is none unless the paper's method decided in one step."""
    is_one_step = plan.options.decode != "free" and evaluation.fit.choices["scoring"] != "sequence"
    if not (PAPER in plan.methods and is_one_step):
        return {}
    tensors: dict[str, np.ndarray] = {}
    for prefix, rows, predictions in (
        ("", plan.split.scored, evaluation.scored),
        ("calibration.", plan.split.fitting.calibration, evaluation.calibration),
    ):
        if rows:
            scores, (sides, labels) = predictions[PAPER].scores, sides_and_outcomes(rows)
            own = {
                "rows": np.array([row.number for row in rows]),
                "logits": scores.contexts.swapaxes(0, 1).astype(np.float32),
                "shares": scores.shares.swapaxes(0, 1).astype(np.float32),
                "group": sides,
                "label": np.where(labels == UNKNOWN, UNKNOWN, labels == FAVORABLE),
            }
            tensors |= {prefix + name: np.ascontiguousarray(each) for name, each in own.items()}
    return {FILE: save(tensors, metadata={"format": str(FORMAT)})}
