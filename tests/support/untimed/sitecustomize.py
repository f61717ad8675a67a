"""On PYTHONPATH, this keeps a worker from timing its steps, so that its drafts are the same on a busy machine."""

from splitfire.engine.spec_decode.costs import StepCosts

StepCosts.record = lambda self, rows, seconds: None
