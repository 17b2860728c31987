import cv2
import numpy as np
import pytest

from examples.rgbt_tracker.data.synthetic import generate, render_scene
from examples.rgbt_tracker.training.sampling import load_sequences


def test_generated_conditions_hide_the_target_from_one_sensor():
    def contrast(condition):
        """How much the first frame's target region changes once the target has left it, in each modality."""
        changes = []
        for seed in range(12):
            (before, (x, y, w, h)), (after, _) = render_scene(np.random.default_rng(seed), condition, range(0, 81, 80))
            changes.append([cv2.absdiff(a, b)[y : y + h, x : x + w].mean() for a, b in zip(before, after, strict=True)])
        return np.mean(changes, axis=0)

    (dark_visible, dark_thermal), (crossed_visible, crossed_thermal) = contrast("LI"), contrast("TC")
    assert dark_visible < crossed_visible / 3 and crossed_thermal < dark_thermal / 2


def test_generating_never_overwrites(footage):
    with pytest.raises(FileExistsError, match="already holds a test split"):
        generate(footage, "test", 1, 1)


def test_an_interrupted_split_is_not_used_and_can_be_generated_again(tmp_path):
    def interrupt_call(rng, condition, times):
        if condition == "TC":  # the second sequence
            raise KeyboardInterrupt
        return render_scene(rng, condition, times)

    with pytest.raises(KeyboardInterrupt):
        generate(tmp_path, "train", sequences=2, frames=3, render_scene=interrupt_call)
    with pytest.raises(ValueError, match="no LasHeR train sequences"):
        load_sequences(tmp_path, 2)
    generate(tmp_path, "train", sequences=2, frames=2)
    assert [len(sequence.boxes) for sequence in load_sequences(tmp_path, 2)] == [2, 2]
