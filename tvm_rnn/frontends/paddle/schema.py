"""The parts of Paddle's framework.proto that a reader needs. Enums are read as integers, and strings as bytes."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name number type", with a star if it repeats.
_MESSAGES = {
    "Scalar": "type 1 int32, b 2 bool, i 3 int64, r 4 double",
    "Attribute": "name 1 bytes, type 2 int32, i 3 int32, f 4 float, s 5 bytes, ints 6 int32*, floats 7 float*, "
    "strings 8 bytes*, b 10 bool, bools 11 bool*, block_idx 12 int32, l 13 int64, blocks_idx 14 int32*, "
    "longs 15 int64*, float64s 16 double*, var_name 17 bytes, vars_name 18 bytes*, float64 19 double, "
    "scalar 20 Scalar, scalars 21 Scalar*",
    "Slot": "parameter 1 bytes, arguments 2 bytes*",
    "Operator": "inputs 1 Slot*, outputs 2 Slot*, type 3 bytes, attrs 4 Attribute*",
    "Tensor": "data_type 1 int32, dims 2 int64*",
    "LodTensor": "tensor 1 Tensor, lod_level 2 int32",
    "Type": "type 1 int32, lod_tensor 3 LodTensor",
    "Variable": "name 1 bytes, type 2 Type, persistable 3 bool",
    "Block": "idx 1 int32, parent_idx 2 int32, vars 3 Variable*, ops 4 Operator*",
    "Program": "blocks 1 Block*",
}
# By an attribute's type, the field that holds its value.
VALUE_FIELDS = ("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block_idx", "l", "blocks_idx", "longs")
VALUE_FIELDS += ("float64s", "var_name", "vars_name", "float64", "scalar", "scalars")  # type: ignore[assignment]
TYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
}
LOD_TENSOR = 7


def _classes(*names: str) -> list[Any]:
    file, field = descriptor_pb2.FileDescriptorProto(name="paddle.proto"), descriptor_pb2.FieldDescriptorProto
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, number, kind in map(str.split, fields.split(",")):
            label, kind = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL, kind.rstrip("*")
            typed = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=int(number), label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Program, Tensor = _classes("Program", "Tensor")
