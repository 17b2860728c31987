import pickle

import cv2
import numpy as np
import pytest
import torch

from benchmarks.tracking import PlainTracker
from examples.rgbt_tracker.export import create_random_inputs, load_network
from examples.rgbt_tracker.frames import Recording
from examples.rgbt_tracker.tracker import Tracker

from .helpers import BOX, track_sequence


@pytest.mark.parametrize("box", [BOX, np.array([0, 185.5, 4, 6])])
def test_the_tracker_follows_the_plain_rule_with_and_without_the_online_template(network, frames, box):
    with torch.no_grad():
        # Spread the logits around zero, so that scores, and not the window alone, choose the cell.
        logits, last = network(**create_random_inputs(network.architecture, 4))[0], network.head.cls_mlp.layers[2]
        last.bias.sub_(logits.mean()).div_(logits.std())
        last.weight.div_(logits.std())
    paths = []
    for threshold in (0, 1):
        plain = PlainTracker(network, frames[0], box, torch.device("cpu"), threshold=threshold)
        paths.append(track_sequence(Tracker(network, "cpu", "float32", threshold), frames, box))
        np.testing.assert_allclose(paths[-1][1:], [plain.update(frame) for frame in frames[1:]], atol=1e-3)
    assert np.abs(paths[0] - paths[1]).max() > 1e-3


def test_an_empty_box_is_reported_but_not_followed(network, frames):
    with torch.no_grad():
        network.head.reg_mlp.layers[2].bias.fill_(-100)
    tracker = Tracker(network, update_threshold=0)
    target = tracker.start(*frames[0], BOX)
    assert tracker.update(target, *frames[1])[2:].tolist() == [0, 0]
    assert target.box.tolist() == [100, 70, 130, 120]


@pytest.mark.parametrize("int8", [False, True])
def test_a_compiled_step_is_one_graph_whatever_the_batch_shrinks_to(network, frames, int8):
    tracker, compiled = (Tracker(network, "cpu", "float32", compile=compile, int8=int8) for compile in (False, True))
    graphs, results = [], []
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        for runner in (tracker, compiled):
            targets = [runner.start_frame(frames[0], BOX + shift) for shift in range(3)]
            results.append(np.vstack([runner.update_frames(targets[:n], frames[1 : n + 1]) for n in (3, 2, 1)]))
    np.testing.assert_allclose(*results, atol=1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize("int8", [False, True])
def test_a_tracker_can_be_sent_to_another_process(network, frames, int8):
    tracker = Tracker(network, "cpu", int8=int8)
    np.testing.assert_array_equal(
        track_sequence(pickle.loads(pickle.dumps(tracker)), frames), track_sequence(tracker, frames)
    )


def test_string_paths_are_accepted_and_a_none_image_raises(merged_file, sequence, tracker, frames):
    recording = Recording(str(sequence / "visible"), str(sequence / "infrared"))
    other = Tracker(load_network(str(merged_file)), "cpu", "float32")
    np.testing.assert_array_equal(track_sequence(other, list(recording)), track_sequence(tracker, frames))
    with pytest.raises(ValueError, match="must have the shape"):
        tracker.start(frames[0][0], None, BOX)  # what cv2.imread returns for a wrong path


def test_one_camera_is_tracked_with_its_brightness_as_the_thermal_view(tracker, sequence, frames):
    alone = list(Recording(sequence / "visible"))
    expected = track_sequence(tracker, [(image, cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)) for (image,) in alone])
    np.testing.assert_array_equal(track_sequence(tracker, alone), expected)
    assert not np.array_equal(track_sequence(tracker, frames), expected)
    target = tracker.start(frames[0][0], box=BOX)
    np.testing.assert_array_equal(tracker.update(target, frames[1][0]), expected[1])


def test_missing_thermal_or_box_argument_raises(tracker, frames):
    with pytest.raises(ValueError, match="began with 2 camera"):
        tracker.update(tracker.start(*frames[0], BOX), frames[1][0])
    with pytest.raises(ValueError, match=r"A box is .* not an array of shape \(192, 256, 3\)"):
        tracker.start(*frames[0])
    with pytest.raises(TypeError, match="needs a box"):
        tracker.start(frames[0][0])
