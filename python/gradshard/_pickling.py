"""Sends the sparse types to other processes as copies.

PyTorch would move their tensors to shared memory instead, and free the memory that they refer to.
"""

import pickle
from multiprocessing.reduction import ForkingPickler

from ._engine import CompressedTensor, CooTensor, RaggedTensor, SelectedRows

for _type in (CompressedTensor, CooTensor, RaggedTensor, SelectedRows):
    ForkingPickler.register(_type, lambda tensor: (pickle.loads, (pickle.dumps(tensor),)))
