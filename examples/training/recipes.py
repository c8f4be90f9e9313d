"""Published recipes for training in 8 and 4 bits, as plans for every product of a function."""

import jaxquant as jq


def nvfp4(square: bool = True, stochastic: bool = True, rotate: bool = True) -> jq.Plan:
    """NVIDIA's recipe, or that recipe without some of its parts.

    Args:
        square: Weights in blocks of 16×16, so that both passes see the same ones.
        stochastic: Stochastic rounding of the gradients.
        rotate: Hadamard blocks of 16 for both operands of the weight's gradient.
    """
    gradients = "g=nvfp4" + ":stochastic" * stochastic
    backward = gradients, gradients + "+rotate(16)" * rotate
    return jq.Plan("w=nvfp4/16x16,a=nvfp4" if square else "nvfp4", backward=backward)


RECIPES = {
    "hybrid FP8": jq.Plan("fp8/tensor", backward="g=fp8_e5m2/tensor"),
    "DeepSeek's FP8": jq.Plan("w=fp8/128x128,a=fp8/128", backward="g=fp8/128"),
    "MXFP8": jq.Plan("mxfp8:rceil", backward="g=mxfp8:rceil"),
    "NVFP4": nvfp4(),
    "NVFP4 with no square blocks": nvfp4(square=False),
    "NVFP4 with no stochastic rounding": nvfp4(stochastic=False),
    "NVFP4 with no rotation": nvfp4(rotate=False),
}
