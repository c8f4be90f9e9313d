"""QNN's enums beside `QuantizationEncoding`, with their own integer values."""

import enum

from jaxquant.formats import Float

UNDEFINED = 0x7FFFFFFF


class Definition(enum.IntEnum):
    """`Qnn_Definition_t`."""

    IMPL_GENERATED = 0
    DEFINED = 1
    UNDEFINED = UNDEFINED


class TensorType(enum.IntEnum):
    """The values of `Qnn_DataType_t` that carry quantized data. Hex digits spell the width."""

    FLOAT_8 = 0x208
    FLOAT_16 = 0x216
    FLOAT_32 = 0x232
    SFIXED_POINT_2 = 0x302
    SFIXED_POINT_4 = 0x304
    SFIXED_POINT_8 = 0x308
    SFIXED_POINT_16 = 0x316
    SFIXED_POINT_32 = 0x332
    UFIXED_POINT_2 = 0x402
    UFIXED_POINT_4 = 0x404
    UFIXED_POINT_8 = 0x408
    UFIXED_POINT_16 = 0x416
    UFIXED_POINT_32 = 0x432

    @property
    def bits(self) -> int:
        return int(self.name.rpartition("_")[2])

    @property
    def is_float(self) -> bool:
        return self.name.startswith("FLOAT")

    @property
    def signed(self) -> bool:
        return not self.name.startswith("U")


class ValueEncoding(enum.IntEnum):
    """The element of a microscaling tensor."""

    MXFP8_E5M2 = 0
    MXFP8_E4M3 = 1
    MXFP6_E3M2 = 2
    MXFP6_E2M3 = 3
    MXFP4_E2M1 = 4

    @property
    def element(self) -> Float:
        return Float(int(self.name[-3]), int(self.name[-1]))
