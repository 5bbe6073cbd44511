"""The pixels with which `--reference` recomputes a conversation."""

import torch

from hsdump.common.options import ModelOptions
from hsdump.dataset.dump_source import DumpSource
from hsdump.dataset.folder_source import FolderSource
from hsdump.prepare.images.planned import PlannedImages
from hsdump.prepare.images.processor import ImageProcessor


class ReferenceImages:
    def __init__(self, source: DumpSource | FolderSource, model: ModelOptions) -> None:
        self._source, self._model = source, model
        self._processor: ImageProcessor | None = None

    def model_inputs(self, position: int) -> dict[str, torch.Tensor]:
        """Nothing for text. Raises RowError if an image is no longer in the input."""
        if isinstance(self._source, FolderSource):
            return {}
        plan, conversation = self._source.planned(position)
        if not conversation.images or not plan.images:
            return {}
        self._processor = self._processor or ImageProcessor(self._model, plan.images.kwargs)
        return self._processor.model_inputs(conversation, PlannedImages(plan, conversation.images))
