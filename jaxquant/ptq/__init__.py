"""Post-training quantization: preparing weights, calibration, smoothing, GPTQ and distillation."""
