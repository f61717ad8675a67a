"""Samples on a back end, from parameters that are given row by row."""

import numpy as np

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.sampler import LOGIT_EDIT, SAMPLING_ROW, SamplingMetadata, sampling_row


def metadata_of(rows):
    """Each row is the arguments of `sampling_row`, but with its own `edits` and `mask` in place of their indices."""
    fields, edits, masks = [], [], []
    for row in map(dict, rows):
        own, mask = np.array(row.pop("edits", []), LOGIT_EDIT).tolist(), row.pop("mask", None)
        fields.append(
            sampling_row(**row, edits=range(len(edits), len(edits) + len(own)), mask=-1 if mask is None else len(masks))
        )
        edits += own
        masks += [] if mask is None else [mask]
    return SamplingMetadata(np.array(fields, SAMPLING_ROW), np.array(edits, LOGIT_EDIT), np.array(masks, np.uint32))


def sample_rows(kernels, logits, rows, sampler=None):
    batch = Batch(len(rows), 1, 1, 1)
    batch.tokens.count[0] = len(rows)
    buffer = Rows(kernels.zeros(len(rows), logits.shape[-1]), batch.tokens)
    buffer.data[:, 0] = kernels.constant(logits)
    return (sampler or kernels.sampler(1)).sample(buffer, metadata_of(rows))()
