"""Parsing tf.train.Example records with protobuf, without TensorFlow."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from anyloader._core.errors import needs_extra


def parse_example(data: bytes | memoryview) -> Mapping[str, Any]:
    """The features of a tf.train.Example, by key."""
    example, damaged = _example_class()
    try:
        parsed = example.FromString(data)
    except damaged:
        raise ValueError("it is not a tf.train.Example") from None
    if parsed.feature_lists:
        raise ValueError("it is a tf.train.SequenceExample, and only tf.train.Example is read")
    return parsed.features.feature


@lru_cache
def _example_class() -> tuple[Any, Any]:
    """The message, and its parser's error. Declaring it here spares importing TensorFlow's."""
    with needs_extra("tfds"):
        from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    many = {"label": "LABEL_REPEATED", "number": 1}
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, kind in enumerate(("bytes", "float", "int64"), 1):
        values = {"name": "value", "type": f"TYPE_{kind.upper()}", **many}
        name = file.message_type.add(name=f"{kind.title()}List", field=[values]).name
        feature.field.add(name=f"{kind}_list", number=number, type_name=name, oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type="TYPE_STRING")
    entry.field.add(name="value", number=2, type_name="Feature")
    features.field.add(name="feature", type_name="FeatureEntry", **many)
    own = {"name": "features", "number": 1, "type_name": "Features"}
    # A SequenceExample starts as an Example does, and its sequences must not be lost unnoticed.
    sequences = {"name": "feature_lists", "number": 2, "type": "TYPE_BYTES"}
    file.message_type.add(name="Example", field=[own, sequences])
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes["Example"], message.DecodeError
