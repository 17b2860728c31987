"""Detect objects in a frame with DETR."""

import cv2
import numpy as np
import torch

from ..data.crops import standardise

DETECTOR = "facebook/detr-resnet-50"
MIN_DETECTION_SCORE = 0.5


def blend_cameras(frame: np.ndarray) -> np.ndarray:
    """Average the visible image and the contrast-stretched thermal one, so that objects in either are present."""
    return cv2.addWeighted(frame[0], 0.6, cv2.normalize(frame[1], frame[1].copy(), 0, 255, cv2.NORM_MINMAX), 0.4, 0)


class Detector:
    def __init__(self, device: torch.device) -> None:
        from transformers import AutoModelForObjectDetection

        self.device = device
        self.model = AutoModelForObjectDetection.from_pretrained(DETECTOR).eval()
        self.model.to(device, memory_format=torch.channels_last)

    @torch.inference_mode()
    def detect_objects(self, frame: np.ndarray) -> np.ndarray:
        """Return one row for each object: x1, y1, x2, y2, score and COCO class index."""
        pixels = torch.from_numpy(blend_cameras(frame)).to(self.device).permute(2, 0, 1)[None]
        output = self.model(standardise(pixels))
        scores, classes = output.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        centres, sizes = output.pred_boxes[0].chunk(2, dim=-1)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1).clamp(0, 1)
        corners *= corners.new_tensor(frame.shape[2:0:-1] * 2)
        return torch.column_stack([corners, scores, classes])[scores >= MIN_DETECTION_SCORE].cpu().numpy()
