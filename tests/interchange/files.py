"""Small files in each layout, and the levels that they mean, worked out from the specifications."""

import json

import numpy as np

from jaxquant.interchange import qnn

X = np.linspace(-40, 40, 24, dtype=np.float32).reshape(4, 6) + np.float32(0.13)


def item(scale=0.25, offset=-33, bitwidth=8, symmetric=False):
    return {
        "bitwidth": bitwidth,
        "dtype": "int",
        "is_symmetric": str(symmetric),
        "max": scale * (offset + 2**bitwidth - 1),
        "min": scale * offset,
        "offset": offset,
        "scale": scale,
    }


def v061(**tensors):
    return {"version": "0.6.1", "activation_encodings": {}, "param_encodings": tensors}


def v100(**fields):
    entry = {"name": "w", "dtype": "INT", "bw": 8, "is_sym": True} | fields
    return {"version": "1.0.0", "activation_encodings": [], "param_encodings": [entry]}


def v200(**fields):
    return {"version": "2.0.0", "encodings": [{"name": "w", "output_dtype": "int8"} | fields]}


def net(data_type=0x408, encoding=0, **payload):
    params = {"definition": 1, "encoding": encoding} | payload
    return {"graph": {"tensors": {"w": {"data_type": data_type, "quant_params": params}}}}


def context(*scales):
    def graph(index, scale):
        params = {
            "definition": "QNN_DEFINITION_DEFINED",
            "quantizationEncoding": "QNN_QUANTIZATION_ENCODING_SCALE_OFFSET",
            "scaleOffset": {"scale": scale, "offset": -33},
        }
        info = {"name": "w", "dataType": "QNN_DATATYPE_UFIXED_POINT_8", "quantizeParams": params}
        return {"info": {"graphName": f"g{index}", "graphInputs": [{"info": info}]}}

    return {"info": {"graphs": [graph(*pair) for pair in enumerate(scales)]}}


DOCUMENTS = {
    "0.6.1": v061(w=[item(0.25 * n, -128, symmetric=True) for n in (1, 2, 3)], a=[item()]),
    "torch": {"activation_encodings": {"fc": {"input": {"0": item()}}}, "param_encodings": {}},
    "bare": {"w": [item()]},
    "1.0.0": v100(enc_type="PER_BLOCK", block_size=3, scale=[0.5] * 8, offset=[-128] * 8),
    "lpbq": v100(
        enc_type="LPBQ",
        compressed_bw=4,
        block_size=3,
        scale=[0.5] * 4,
        offset=[-128] * 4,
        per_block_int_scale=[1, 16] * 4,
    ),
    "2.0.0": v200(y_scale=[[0.5, 1.5]] * 4, y_zero_point=[[1, -2]] * 4, axis=1, block_size=3),
    "2.1.0": v200(
        y_scale={"x": [[3, 5]] * 4, "x_scale": [0.5] * 4, "axis": 0}, axis=1, block_size=3
    ),
    "net": net(scale_offset={"bitwidth": 8, "scale": 0.25, "offset": -33}),
    "context": context(0.25, 0.25),
}


def read(folder, document, **options):
    """Reads a document, its text or its bytes."""
    data = document if isinstance(document, str | bytes) else json.dumps(document)
    path = folder / "model.encodings"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return qnn.read(path, **options)


def rounded(x, scale, low, high, shift=0.0):
    """The nearest of the levels `scale · (n + shift)`, for whole `n` from `low` to `high`."""
    scale, shift = np.asarray(scale, np.float32), np.float32(shift)
    levels = np.clip(np.rint(x / scale - shift), low, high).astype(np.float32)
    return (levels + shift) * scale
