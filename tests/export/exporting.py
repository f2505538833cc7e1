"""Exports a model once, to run it at other sizes through torch.export and onnxruntime."""

import onnx
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves


def assert_close(found, expected):
    torch.testing.assert_close(tree_leaves(found), tree_leaves(expected), rtol=2e-5, atol=2e-6)


class Exported:
    def __init__(self, model, example, dynamic_shapes):
        self.model = model.eval()
        self.program = torch.export.export(model, example, dynamic_shapes=dynamic_shapes)
        self.module = self.program.module()
        self.proto = torch.onnx.export(self.program, verbose=False).model_proto
        onnx.checker.check_model(self.proto, full_check=True)
        assert {node.domain for node in self.proto.graph.node} == {""}
        assert not self.proto.functions
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            self.proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def run_onnx(self, *arguments):
        names = [given.name for given in self.session.get_inputs()]
        arrays = [leaf.numpy() for leaf in tree_leaves(arguments) if leaf is not None]
        outputs = self.session.run(None, dict(zip(names, arrays, strict=True)))
        return [torch.from_numpy(output) for output in outputs]

    @torch.no_grad()
    def assert_matches(self, *arguments):
        """Both exports against the eager model, which runs on the fused kernels."""
        expected = self.model(*arguments)
        assert_close(self.module(*arguments), expected)
        assert_close(self.run_onnx(*arguments), expected)
