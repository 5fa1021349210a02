"""The fields of Caffe's protobuf messages that onnxrep writes, under Caffe's names and numbers."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_ENUMS = {"PoolMethod": ("MAX", "AVE"), "EltwiseOp": ("PROD", "SUM", "MAX")}
# Each field is its number, its type with * if it repeats, and its name.
_MESSAGES = {
    "Net": "1 string name, 100 Layer* layer",
    "Layer": """1 string name, 2 string type, 3 string* bottom, 4 string* top, 7 Blob* blobs, 104 OnAxis concat_param,
        106 Convolution convolution_param, 110 Eltwise eltwise_param, 117 InnerProduct inner_product_param,
        118 LRN lrn_param, 121 Pooling pooling_param, 122 Power power_param, 123 ReLU relu_param,
        125 OnAxis softmax_param, 126 Slice slice_param, 133 Reshape reshape_param, 142 Scale scale_param,
        143 Input input_param, 202 Permute permute_param""",
    "Shape": "1 int64* dim",
    "Blob": "5 bytes data, 7 Shape shape",  # packed floats are encoded just as their bytes are
    "OnAxis": "2 int32 axis",
    "Convolution": """1 uint32 num_output, 2 bool bias_term, 3 uint32* pad, 4 uint32* kernel_size, 5 uint32 group,
        6 uint32* stride, 9 uint32 pad_h, 10 uint32 pad_w, 11 uint32 kernel_h, 12 uint32 kernel_w, 13 uint32 stride_h,
        14 uint32 stride_w, 18 uint32* dilation""",
    "Eltwise": "1 EltwiseOp operation",
    "InnerProduct": "1 uint32 num_output, 2 bool bias_term",
    "Input": "1 Shape* shape",
    "LRN": "1 uint32 local_size, 2 float alpha, 3 float beta",
    "Permute": "1 uint32* order",
    "Pooling": """1 PoolMethod pool, 2 uint32 kernel_size, 3 uint32 stride, 4 uint32 pad, 5 uint32 kernel_h,
        6 uint32 kernel_w, 7 uint32 stride_h, 8 uint32 stride_w, 9 uint32 pad_h, 10 uint32 pad_w,
        12 bool global_pooling""",
    "Power": "1 float power, 2 float scale, 3 float shift",
    "ReLU": "1 float negative_slope",
    "Reshape": "1 Shape shape",
    "Scale": "1 int32 axis, 4 bool bias_term",
    "Slice": "2 uint32* slice_point, 3 int32 axis",
}


def _net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, kind, field_name in map(str.split, fields.split(",")):
            label = _Field.LABEL_REPEATED if kind.endswith("*") else _Field.LABEL_OPTIONAL
            field, kind = message.field.add(name=field_name, number=int(number), label=label), kind.rstrip("*")
            if kind in _ENUMS:
                values = message.enum_type.add(name=kind).value
                for index, value in enumerate(_ENUMS[kind]):
                    values.add(name=value, number=index)
                field.type, field.type_name = _Field.TYPE_ENUM, f".caffe.{name}.{kind}"
            elif kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".caffe.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # of its own, so that Caffe can be imported beside it
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("caffe.Net"))


NetMessage = _net_class()
