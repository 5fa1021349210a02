import sys

import numpy as np
import onnx
import pytest

from onnxrep import OnnxrepError
from onnxrep.export.rknn import BuildFailed, Toolkit, noise
from onnxrep.export.rknn.table import read_table

LOG = """
D RKNN: [09:54:07.752]        Network Layer Information Table
D RKNN: [09:54:07.752] ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) RW(KB) FullName
D RKNN: [09:54:07.752] 0  InputOperator  INT8 CPU \\           (1,3,8,8)  0/0/0       3  InputOperator:x
D RKNN: [09:54:07.752] 1  ConvRelu       INT8 NPU (1,3,8,8),(8) (1,8,8,8) 31/92/92 {} 4  Conv:a 1 b
D RKNN: [09:54:07.752] 2  Exp            INT8 CPU (1,8,8,8)    (1,8,8,8)  0/0/0       16 Exp:y
D RKNN: [09:54:07.752] 3  OutputOperator INT8 CPU (1,8,8,8)    \\         0/0/0       16 OutputOperator:y
D RKNN: [09:54:07.752] <<<<<<<< end: rknn::RKNNModelRegCmdbuildPass
"""


def after_conv(tail, side=16, opset=17):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g (float[1,3,16,16] x) => (float[1,8,{side},{side}] y)'
        f"<float[4] twice = {{1, 1, 2, 2}}> {{ c = Conv<pads=[1,1,1,1]>(x, w) y = {tail} }}"
    )
    weight = np.random.default_rng(0).normal(0, 0.2, (8, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.mark.parametrize("sparsity", ["", "0%", "50.0%/50.0%/0.0% - Up:0.0%"])
def test_the_table_is_read_with_each_chips_columns(sparsity):
    table = read_table(LOG.format(sparsity))
    assert [layer.name for layer in table.layers] == ["Conv:a 1 b", "Exp:y"]
    assert (table.cycles, table.kilobytes, [layer.kind for layer in table.on_cpu]) == (92, 20, ["Exp"])


def test_a_table_of_another_form_is_not_read_in_part():
    assert read_table(LOG.format("unknown")) is None


def test_a_python_without_the_toolkit_gets_one_line():
    with pytest.raises(OnnxrepError, match="does not run in .*No module named 'rknn'"), Toolkit(sys.executable) as bare:
        bare.build(after_conv("Relu(c)"), "rk3588")


def test_a_crash_and_a_refusal_do_not_harm_the_next_build(toolkit):
    with pytest.raises(BuildFailed, match="crashed") as failure:
        toolkit.build(cubic := after_conv('Resize<mode="cubic">(c, , twice)', 32), "rk3566", noise(cubic))
    assert failure.value.crashed
    with pytest.raises(BuildFailed, match="opset 20") as failure:
        toolkit.build(after_conv("Relu(c)", opset=20), "rk3588")
    assert not failure.value.crashed
    built = toolkit.build(model := after_conv("Exp(c)"), "rk3588", noise(model))
    assert [(layer.kind, layer.unit) for layer in built.table.layers] == [("Conv", "NPU"), ("Exp", "CPU")]
    assert built.content.startswith(b"RKNN") and built.table.cycles > 0
