import torch

from examples.rgbt_tracker.config import Recipe
from examples.rgbt_tracker.export import create_random_inputs, export_onnx, load_network
from examples.rgbt_tracker.network.adapters import load_adapter
from examples.rgbt_tracker.network.checkpoints import read_checkpoint


@torch.no_grad()
def test_merging_keeps_outputs_and_needs_no_backbone(gola_file, merged_file):
    merged = load_network(merged_file, backbone="no/such/directory")
    inputs = create_random_inputs(merged.architecture, 2)
    torch.testing.assert_close(merged(**inputs), load_adapter(read_checkpoint(gola_file), Recipe()).eval()(**inputs))


@torch.no_grad()
def test_onnx_matches_pytorch_at_another_batch_size(merged_file, network, tmp_path):
    import onnxruntime

    export_onnx(merged_file, tmp_path / "tracker.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["tracker.onnx"]
    inputs = create_random_inputs(network.architecture, 3)
    session = onnxruntime.InferenceSession(tmp_path / "tracker.onnx")
    outputs = session.run(["logits", "boxes"], {name: values.numpy() for name, values in inputs.items()})
    torch.testing.assert_close([torch.from_numpy(output) for output in outputs], list(network(**inputs)))
